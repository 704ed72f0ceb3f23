"""What the commands print. Text from users and models is never read as markup or escapes."""

import re
import time
from types import TracebackType
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Table

from paceline.cli.duration import show_duration

if TYPE_CHECKING:
    from paceline.report import Measurement

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_LOG_SECONDS = 20


def printable(text: str) -> str:
    r"""`text` with its control characters spelled out.

    >>> print(printable("\x1b[2Jhello"))
    \x1b[2Jhello
    """
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


class StageDisplay:
    """Progress on stderr: a bar in a terminal, and a line now and then in a log."""

    def __init__(self) -> None:
        self.console = Console(stderr=True, markup=False, highlight=False)
        self.bar = Progress(
            TextColumn("{task.description}"),
            BarColumn(bar_width=20),
            TextColumn("{task.fields[status]}"),
            console=self.console,
            transient=True,
            refresh_per_second=2,  # Drawing takes time from what is being timed.
            disable=not self.console.is_terminal,
        )
        self.stage, self.note = "", ""
        self.started = self.logged = 0.0

    def __enter__(self) -> "StageDisplay":
        self.bar.start()
        return self

    def __exit__(self, kind: type | None, error: object, trace: TracebackType | None) -> None:
        if kind is None:
            self._end_stage()
        if not self.bar.disable:
            self.bar.stop()

    def __call__(self, stage: str, done: float | None = None, note: str = "") -> None:
        now = time.monotonic()
        if stage != self.stage:
            self._end_stage()
            self.stage, self.started, self.logged = stage, now, now
            self.task = self.bar.add_task(stage, total=None if done is None else 1, status="")
        self.note = f", {note}" if note else ""
        if done or note:
            status = note
            if done:
                left = show_duration((now - self.started) * (1 - done) / done)
                status = f"{done:.0%}, {left} left{self.note}"
            self.bar.update(self.task, completed=done, status=status)
            if self.bar.disable and now - self.logged > _LOG_SECONDS:
                self.console.print(f"{stage}: {status}", soft_wrap=True)
                self.logged = now

    def _end_stage(self) -> None:
        if self.stage:
            self.bar.remove_task(self.task)
            took = show_duration(time.monotonic() - self.started)
            self.console.print(f"{self.stage}: done in {took}{self.note}", soft_wrap=True)


def print_table(cells: list[list[str]]) -> None:
    headings, *rows = cells
    table = Table(*headings, box=box.SIMPLE_HEAD, pad_edge=False, padding=(0, 0, 0, 1))
    for column in table.columns[1:]:
        column.justify = "right"
    table.columns[0].overflow = "fold"
    for row in rows:
        table.add_row(*map(printable, row))
    Console(markup=False, emoji=False).print(table)


def print_measurement(measured: "Measurement") -> None:
    print_table(measured.table)
    print(f"Acceptance length: {measured.acceptance_length:.2f} tokens for each target pass")
    agreement = f"{measured.top1_agreement:.1%} the same top token"
    print(f"KL from the original: {measured.kl:.2g} nats a token, {agreement}")
    print(measured.conditions)
