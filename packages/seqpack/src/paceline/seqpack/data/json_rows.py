"""JSON Lines and JSON lists, one row at a time. Both can come in any layout, under either name."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from paceline.seqpack.data.limits import MOST_CHARACTERS, too_large
from paceline.seqpack.errors import InputError

_BLOCK = 2**16
_NOT_SPACE = re.compile(r"[^\s\ufeff]")  # Joined files have byte-order marks inside.
_DECODE = json.JSONDecoder().raw_decode


def json_rows(text: TextIO, name: str) -> Iterator[tuple[str, Any]]:
    scanner = _Scanner(text, name)
    while first := scanner.peek():
        if first != "[":
            yield f"{name}, line {scanner.line}", scanner.value()
            continue
        scanner.skip()
        item = 0
        while scanner.peek() != "]":
            item += 1
            yield f"{name}, item {item} (line {scanner.line})", scanner.value()
            if scanner.peek() == ",":
                scanner.skip()
            elif scanner.peek() != "]":
                raise scanner.invalid("Expecting ',' or ']'", scanner.at)
        scanner.skip()


class _Scanner:
    """A window on the text that holds little more than the row at hand."""

    def __init__(self, text: TextIO, name: str) -> None:
        self.text, self.name = text, name
        self.window, self.at, self.line = "", 0, 1

    def peek(self) -> str:
        """Move to the next character that is not space, and return it. At the end it is empty."""
        while not (found := _NOT_SPACE.search(self.window, self.at)):
            self._move(len(self.window))
            if not self._read():
                return ""
        self._move(found.start())
        return found[0]

    def skip(self) -> None:
        self.at += 1

    def value(self) -> Any:
        while True:
            try:
                value, end = _DECODE(self.window, self.at)
            except json.JSONDecodeError as error:
                # The window may have ended in a string, a word or an escape.
                cut = error.msg.startswith("Unterminated") or error.pos > len(self.window) - 16
                if cut and len(self.window) - self.at > MOST_CHARACTERS:
                    raise too_large(f"{self.name}, line {self.line}") from None
                if not (cut and self._read()):
                    raise self.invalid(error.msg.removesuffix(" at"), error.pos) from None
            except (RecursionError, ValueError):
                raise self.invalid("Nested too deeply, or a huge number", self.at) from None
            else:
                if end - self.at > MOST_CHARACTERS:
                    raise too_large(f"{self.name}, line {self.line}")
                self._move(end)
                return value

    def invalid(self, reason: str, place: int) -> InputError:
        line = self.line + self.window.count("\n", self.at, place)
        where = f"at line {line}, " if line != self.line else ""
        found = self.window[place : place + 20].partition("\n")[0]
        return InputError(
            f"{self.name}, line {self.line}: not valid JSON ({reason} {where}"
            f"{f'before {found!r}' if found else 'where the line ends'}). "
            "The file must be JSON Lines, or a JSON list of objects."
        )

    def _move(self, place: int) -> None:
        self.line += self.window.count("\n", self.at, place)
        self.at = place

    def _read(self) -> bool:
        more = self.text.read(max(_BLOCK, len(self.window) - self.at))
        if more:
            self.window, self.at = self.window[self.at :] + more, 0
        return bool(more)
