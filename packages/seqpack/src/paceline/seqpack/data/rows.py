"""Recognizing a row's shape."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from paceline.seqpack.data.files import read_file
from paceline.seqpack.data.messages import (
    Message,
    as_list,
    has_roles,
    is_blank,
    messages_of,
    structured,
    text_of,
    tools_of,
)
from paceline.seqpack.data.tokens import MASKS, Tokens, tokens_of
from paceline.seqpack.errors import InputError

# Each field, and the columns that stand for it.
FIELDS = {
    "input_ids": ("input_ids", "token_ids"),
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "question", "instruction"),
    "turns": ("turns",),
    "text": ("text",),
    "input": ("input", "context"),
    "completion": ("completion", "answer", "output", "response"),
    "history": ("history",),
    "system": ("system", "system_prompt"),
    "tools": ("tools",),
    "chat_template_kwargs": ("chat_template_kwargs",),
    "category": ("category",),
    "labels": ("labels",),
    **{name: (name,) for name in (*MASKS, "attention_mask")},
}
_CHAT = {"system", "tools", "chat_template_kwargs"}
_SHAPES = {  # In order of precedence, with the other fields that each uses.
    "input_ids": {"labels", "attention_mask", *MASKS},
    "messages": {"completion", *_CHAT},
    "prompt": {"input", "completion", "history", *_CHAT},
    "turns": _CHAT,
    "text": set(),
}


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Any] | None = None
    origin: str = "The conversation"  # where it came from, for error messages
    template_arguments: Mapping[str, Any] = field(default_factory=dict)
    category: str = field(default="", kw_only=True)  # which `paceline bench` groups by


@dataclass(frozen=True)
class Document:
    text: str
    origin: str
    category: str = ""


Sample = Conversation | Document | Tokens


@dataclass(frozen=True)
class Rewrite:
    """A change to each row, before its shape is recognized."""

    apply: Callable[[Any, Path, str], Any]  # takes a row, its file, and the words for its place
    key: str  # a digest of what the examples depend on, beside the files


def read_samples(
    files: Iterable[Path],
    columns: Mapping[str, str],
    notes: Counter[str],
    rewrite: Rewrite | None = None,
) -> Iterator[Sample]:
    """`columns` maps fields to the files' own names. `notes` counts what is left out."""
    if unknown := [name for name in columns if name not in FIELDS]:
        raise InputError(f"There is no field {unknown[0]!r}. Map one of: {', '.join(FIELDS)}.")
    unseen = {plain_name(column) for column in columns.values()}
    for path in files:
        for origin, row in read_file(path):
            row = rewrite.apply(row, path, origin) if rewrite else row
            if not isinstance(row, dict):
                raise InputError(f"{origin} has no fields. Each row must be an object.")
            named = {plain_name(name): value for name, value in row.items()}
            if len(named) < len(row):
                raise InputError(f"{origin} has columns that differ only in case: {list(row)}.")
            unseen -= named.keys()
            shape, fields = _fields(named, columns, notes)
            if shape:
                yield _sample(shape, fields, origin, notes)
            elif plain_name(columns.get("text", "text")) in named and fields.keys() <= {"category"}:
                notes["Rows of empty text, left out"] += 1
            else:
                raise InputError(
                    f"{origin} has the columns {list(row)}, but needs one of these, not empty: "
                    "messages, conversations, prompt, question, instruction, turns, text or "
                    "input_ids. Map other names with --column prompt=NAME --column "
                    "completion=NAME, or with `columns` in a recipe or a call."
                )
    if unseen:
        raise InputError(f"No row has the column {min(unseen)!r}. The last has {list(row)}.")


def plain_name(name: str) -> str:
    return name.strip().lower().replace(" ", "_")


def _fields(
    row: dict[str, Any], columns: Mapping[str, str], notes: Counter[str]
) -> tuple[str | None, dict[str, Any]]:
    """The row's shape, and the value of each field that is not blank."""
    filled = {name for name, value in row.items() if not is_blank(value)}
    mapped = {name: plain_name(column) for name, column in columns.items()}
    free = filled - set(mapped.values())
    known = [
        (name, alias) for name, aliases in FIELDS.items() for alias in aliases if alias in free
    ]
    sources = dict(reversed(known)) | mapped
    if "prompt" not in sources and sources.get("input") == "input" and "completion" in sources:
        sources["prompt"] = sources.pop("input")
    sources = {name: column for name, column in sources.items() if column in filled}
    shapes = [shape for shape in _SHAPES if shape in columns] or _SHAPES
    shape = next((shape for shape in shapes if shape in sources), None)
    if shape:
        used = {sources.get(name) for name in (shape, "category", *_SHAPES[shape])}
        for column in sorted({*sources.values(), *(alias for _, alias in known)} - used):
            notes[f"Rows read from `{sources[shape]}` whose `{column}` is not used"] += 1
    return shape, {name: row[column] for name, column in sources.items()}


def _sample(shape: str, row: dict[str, Any], origin: str, notes: Counter[str]) -> Sample:
    category = str(row.get("category", "")).strip()
    match shape:
        case "input_ids":
            return tokens_of(row, origin)
        case "text":
            return Document(text_of(row["text"], origin), origin, category)
        case "messages":
            messages = messages_of(row["messages"], origin)
            if "completion" in row and messages and messages[-1]["role"] == "assistant":
                notes["Rows whose completion is not used, as their messages end in an answer"] += 1
            elif "completion" in row:
                messages = _completed(messages, row["completion"], origin)
        case "prompt":
            messages = _exchange(row, origin)
        case _:
            turns = as_list(row["turns"], "turns", origin)
            messages = _turn("user", turns if has_roles(turns) else next(iter(turns), ""), origin)
            if len(turns) > len(messages):
                notes["Later `turns` left out, for want of answers"] += len(turns) - 1
    if not any(message["content"].strip() for message in messages):
        raise InputError(f"{origin} has no text. Fill the row in, or remove it.")
    if "system" in row and messages[0]["role"] != "system":
        messages = _turn("system", row["system"], origin) + messages
    arguments = structured(row.get("chat_template_kwargs", {}), "chat_template_kwargs", origin)
    if not isinstance(arguments, dict):
        raise InputError(f"{origin}: chat_template_kwargs must be an object.")
    return Conversation(
        messages, tools_of(row.get("tools"), origin), origin, arguments, category=category
    )


def _turn(role: str, value: Any, origin: str) -> list[Message]:
    if has_roles(value):
        return messages_of(value, origin)
    return [{"role": role, "content": text_of(value, origin)}]


def _exchange(row: dict[str, Any], origin: str) -> list[Message]:
    """A prompt and its completion, with Alpaca's `input` and `history`."""
    messages = []
    for pair in as_list(row.get("history"), "history", origin):
        if not isinstance(pair, list) or len(pair) != 2:
            raise InputError(f"{origin}: history must hold pairs of a prompt and its answer.")
        messages += _turn("user", pair[0], origin) + _turn("assistant", pair[1], origin)
    asked = _turn("user", row["prompt"], origin)
    if "input" in row and not has_roles(row["prompt"]):
        asked[0]["content"] += "\n\n" + text_of(row["input"], origin)
    return messages + (
        _completed(asked, row["completion"], origin) if "completion" in row else asked
    )


def _completed(prompt: list[Message], completion: Any, origin: str) -> list[Message]:
    """Earlier answers in a prompt are context: only the completion is learned."""
    context = [m | {"weight": 0} if m["role"] == "assistant" else m for m in prompt]
    return context + _turn("assistant", completion, origin)
