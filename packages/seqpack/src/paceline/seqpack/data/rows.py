"""Recognizing a row's shape."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline.seqpack.batch import IGNORED
from paceline.seqpack.data.files import read_file
from paceline.seqpack.data.messages import (
    Message,
    as_list,
    is_blank,
    messages_of,
    structured,
    text_of,
    tools_of,
)
from paceline.seqpack.errors import InputError

# Each field, and the columns that stand for it. The first five decide the shape, in this order.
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
    "labels": ("labels",),
    "loss_mask": ("loss_mask", "assistant_masks", "completion_mask"),
    "attention_mask": ("attention_mask",),
}
_SHAPES = list(FIELDS)[:5]


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Any] | None = None
    origin: str = "The conversation"  # where it came from, for error messages
    template_arguments: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Document:
    text: str
    origin: str


@dataclass(frozen=True)
class Tokens:
    ids: NDArray[np.int64]
    mask: NDArray[np.bool_]
    origin: str


Sample = Conversation | Document | Tokens


def read_samples(
    files: Iterable[Path], columns: Mapping[str, str], notes: Counter[str]
) -> Iterator[Sample]:
    """`columns` maps fields to the files' own names. `notes` counts what is left out."""
    if unknown := [name for name in columns if name not in FIELDS]:
        raise InputError(f"There is no field {unknown[0]!r}. Map one of: {', '.join(FIELDS)}.")
    unseen = {_plain(column) for column in columns.values()}
    for path in files:
        for origin, row in read_file(path):
            if not isinstance(row, dict):
                raise InputError(f"{origin} has no fields. Each row must be an object.")
            named = {_plain(name): value for name, value in row.items()}
            if len(named) < len(row):
                raise InputError(f"{origin} has columns that differ only in case: {list(row)}.")
            unseen -= named.keys()
            yield _sample(_fields(named, columns), list(row), columns, origin, notes)
    if unseen:
        raise InputError(f"No row has the column {min(unseen)!r}. The last has {list(row)}.")


def _plain(name: str) -> str:
    return name.strip().lower().replace(" ", "_")


def _fields(row: dict[str, Any], columns: Mapping[str, str]) -> dict[str, Any]:
    mapped = {name: row.get(_plain(column)) for name, column in columns.items()}
    taken = set(map(_plain, columns.values()))
    free = {name: value for name, value in row.items() if name not in taken and not is_blank(value)}
    found = {
        name: free[alias]
        for name, aliases in FIELDS.items()
        for alias in reversed(aliases)
        if alias in free
    }
    if "prompt" not in found | mapped and "input" in free and "completion" in found | mapped:
        found["prompt"] = found.pop("input")
    return {name: value for name, value in (found | mapped).items() if not is_blank(value)}


def _sample(
    row: dict[str, Any],
    names: list[str],
    columns: Mapping[str, str],
    origin: str,
    notes: Counter[str],
) -> Sample:
    shapes = [shape for shape in _SHAPES if shape in columns] or _SHAPES
    match next((shape for shape in shapes if shape in row), None):
        case "input_ids":
            return tokens_of(row, origin)
        case "text":
            return Document(text_of(row["text"], origin), origin)
        case "messages":
            messages = messages_of(row["messages"], origin)
        case "prompt":
            messages = _exchange(row, origin)
        case "turns":
            turns = as_list(row["turns"], "turns", origin)
            messages = _turn("user", turns if _has_roles(turns) else next(iter(turns), ""), origin)
            if len(turns) > len(messages):
                notes["Later `turns` left out, for want of answers"] += len(turns) - 1
        case _:
            raise InputError(
                f"{origin} has the columns {names}, but needs one of these, not empty: "
                "messages, "
                "conversations, prompt, question, instruction, turns, text or input_ids. "
                "Map other names with --column prompt=NAME --column completion=NAME, or with "
                "`columns` in a recipe or a call."
            )
    if not any(message["content"].strip() for message in messages):
        raise InputError(f"{origin} has no text. Fill the row in, or remove it.")
    if "system" in row and messages[0]["role"] != "system":
        messages = _turn("system", row["system"], origin) + messages
    arguments = structured(row.get("chat_template_kwargs", {}), "chat_template_kwargs", origin)
    if not isinstance(arguments, dict):
        raise InputError(f"{origin}: chat_template_kwargs must be an object.")
    return Conversation(messages, tools_of(row.get("tools"), origin), origin, arguments)


def _has_roles(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and ("role" in first or "from" in first)


def _turn(role: str, value: Any, origin: str) -> list[Message]:
    if _has_roles(value):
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
    if "input" in row and not _has_roles(row["prompt"]):
        asked[0]["content"] += "\n\n" + text_of(row["input"], origin)
    if "completion" not in row:
        return messages + asked
    # Earlier answers in a prompt are context: only the completion is learned.
    context = [m | {"weight": 0} if m["role"] == "assistant" else m for m in asked]
    return messages + context + _turn("assistant", row["completion"], origin)


def tokens_of(row: Mapping[str, Any], origin: str) -> Tokens:
    """Token ids, without the padding that an `attention_mask` shows."""

    def column(name: str) -> NDArray[np.int64]:
        try:
            values = np.asarray(structured(row[name], name, origin))
        except ValueError:
            values = np.empty(0)
        if values.ndim != 1 or values.dtype.kind not in "iub":
            raise InputError(f"{origin}: {name} must be a flat list of whole numbers.")
        return values.astype(np.int64)

    ids = column("input_ids")
    given = {
        name: column(name) for name in ("labels", "loss_mask", "attention_mask") if name in row
    }
    for name, values in given.items():
        if len(values) != len(ids):
            raise InputError(f"{origin} has {len(ids)} input_ids, but {len(values)} in {name}.")
    labels, ones = given.get("labels", ids), np.ones_like(ids)
    if ((labels != ids) & (labels != IGNORED)).any():
        raise InputError(f"{origin}: each label must be its own token, unshifted, or {IGNORED}.")
    mask = (labels != IGNORED) & (given.get("loss_mask", ones) != 0)
    real = given.get("attention_mask", ones) != 0
    if not real.any():
        raise InputError(f"{origin} has no tokens but padding.")
    return Tokens(ids[real], mask[real], origin)
