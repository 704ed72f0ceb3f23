"""How a pipeline tells its caller where it is."""

from typing import Protocol


class Progress(Protocol):
    def __call__(self, stage: str, done: float | None = None, note: str = "") -> None:
        """`done` runs from 0 to 1, and is None for a stage that cannot tell."""


def silent(stage: str, done: float | None = None, note: str = "") -> None:
    """Report nothing."""
