"""Prompts: reading them from a file, and turning them into a model's tokens."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from paceline.seqpack.errors import InputError

_FIELDS = ("messages", "prompt", "question", "instruction")
_FORMAT = "Prompts must be JSON Lines, or a JSON list of objects."
_NOT_SPACE = re.compile(r"\S")


@dataclass(frozen=True)
class Prompt:
    """A conversation that waits for the assistant's turn."""

    messages: list[dict[str, Any]]
    tools: list[Any] | None = None
    origin: str = "The prompt"  # where it came from, for error messages

    @classmethod
    def from_text(cls, text: str) -> "Prompt":
        return cls([{"role": "user", "content": text}])

    @property
    def text(self) -> str:
        """The last message."""
        return str(self.messages[-1]["content"])

    def encode(self, tokenizer: PreTrainedTokenizerBase) -> list[int]:
        """The tokens of the model's own chat template, up to where the answer starts."""
        try:
            text = tokenizer.apply_chat_template(
                self.messages, tools=self.tools, add_generation_prompt=True, tokenize=False
            )
            return list(tokenizer.encode(str(text), add_special_tokens=False))
        except (TemplateError, TypeError, ValueError) as error:
            raise InputError(f"{self.origin} does not fit the chat template: {error}") from error


def read_prompts(path: str | Path) -> list[Prompt]:
    """Read rows with a `messages`, `prompt`, `question` or `instruction` field.

    Answers in the file are left out, since the model writes its own.
    """
    try:
        data = Path(path).read_bytes()
        text = data.decode(json.detect_encoding(data))
        prompts = [_prompt(row, f"{path}, {place}") for place, row in _rows(text)]
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (byte {error.start}). {_FORMAT}") from error
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise InputError(f"{path}, {place}: not valid JSON ({error.msg}). {_FORMAT}") from error
    if not prompts:
        raise InputError(f"{path} is empty. It needs one prompt a row.")
    return prompts


def _rows(text: str) -> Iterator[tuple[str, Any]]:
    decoder, end, line, counted = json.JSONDecoder(), 0, 1, 0
    while found := _NOT_SPACE.search(text, end):
        line, counted = line + text.count("\n", counted, found.start()), found.start()
        value, end = decoder.raw_decode(text, found.start())
        if isinstance(value, list):
            yield from ((f"item {number}", row) for number, row in enumerate(value, 1))
        else:
            yield f"line {line}", value


def _prompt(row: Any, origin: str) -> Prompt:
    fields = row if isinstance(row, dict) else {}
    name = next((name for name in _FIELDS if fields.get(name)), None)
    if name is None:
        found = f"the fields {list(row)}" if isinstance(row, dict) else "no fields"
        raise InputError(
            f"{origin} has {found}. A row needs one of these, not empty: {', '.join(_FIELDS)}."
        )
    if isinstance(row[name], list):
        messages = [_message(message, origin) for message in row[name]]
    else:
        parts = [row[name], row.get("input") if name == "instruction" else None]
        content = "\n\n".join(_text(part, origin) for part in parts if part not in (None, ""))
        messages = [{"role": "user", "content": content}]
    if row.get("system") and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": _text(row["system"], origin)})
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not any(m["role"] == "user" and m["content"].strip() for m in messages):
        raise InputError(f"{origin} has no text from the user. Fill the row in, or remove it.")
    return Prompt(messages, row.get("tools") or None, origin)


def _message(message: Any, origin: str) -> dict[str, Any]:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise InputError(f"{origin}: each message must be an object with a role and content.")
    return message | {"content": _text(message.get("content") or "", origin)}


def _text(content: Any, origin: str) -> str:
    """A string, or OpenAI's list of text parts, which vLLM joins with newlines."""
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(isinstance(p, dict) and "text" in p for p in content):
        return "\n".join(_text(part["text"], origin) for part in content)
    raise InputError(f"{origin}: expected text, but found {json.dumps(content)[:60]}.")
