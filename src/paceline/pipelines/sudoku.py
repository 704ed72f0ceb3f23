"""Sudoku as chat data. A grid is its rows end to end, with a dot for an empty cell."""

import json
import random
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from paceline.seqpack import InputError

PREFIX = "sudoku:"
_HELD_OUT_ONE_IN = 8
_DUG = 400  # Training puzzles are symmetries of so many, since digging one out is slow.


class Puzzle(NamedTuple):
    question: str
    answer: str


@dataclass(frozen=True)
class Sudoku:
    """Boxes have two rows. Every puzzle has exactly one solution."""

    size: int
    clues: range

    @classmethod
    def named(cls, data: Sequence[str]) -> "Sudoku | None":
        """The game that a recipe's `data` names, if it names one."""
        if not any(name.startswith(PREFIX) for name in data):
            return None
        games = {f"{PREFIX}4x4": cls(4, range(4, 9)), f"{PREFIX}6x6": cls(6, range(10, 19))}
        if len(data) > 1 or data[0] not in games:
            raise InputError(f"data is {', '.join(data)}. Name {' or '.join(games)}, and no more.")
        return games[data[0]]

    def training(self, count: int, seed: int) -> list[Puzzle]:
        pick = random.Random(f"train {seed}")
        dug = [self._dug(self._solution(pick), pick) for _ in range(min(count, _DUG))]
        made = iter(lambda: self._mirrored(pick.choice(dug), pick), None)
        return list(islice((p for p in made if not _is_held_out(p.answer)), count))

    def held_out(self, count: int) -> list[Puzzle]:
        """The same for every seed. No training puzzle has one of their solutions."""
        pick = random.Random("held out")
        solutions = filter(_is_held_out, iter(lambda: self._solution(pick), None))
        return [self._dug(solution, pick) for solution in islice(solutions, count)]

    @cached_property
    def _peers(self) -> list[list[int]]:
        """For each cell, the cells of its row, its column and its box."""
        places = [divmod(cell, self.size) for cell in range(self.size**2)]
        units = [{("r", r), ("c", c), (r // 2, c // (self.size // 2))} for r, c in places]
        return [[cell for cell, other in enumerate(units) if own & other] for own in units]

    def _solutions(self, grid: str, pick: random.Random) -> Iterator[str]:
        """In random order. The cell with the fewest choices is filled first."""
        digits = set("123456"[: self.size])
        empty = (cell for cell, digit in enumerate(grid) if digit == ".")
        choices = {cell: digits - {grid[peer] for peer in self._peers[cell]} for cell in empty}
        if not choices:
            yield grid
            return
        cell = min(choices, key=lambda cell: len(choices[cell]))
        for digit in pick.sample(sorted(choices[cell]), len(choices[cell])):
            yield from self._solutions(grid[:cell] + digit + grid[cell + 1 :], pick)

    def _solution(self, pick: random.Random) -> str:
        return next(self._solutions("." * self.size**2, pick))

    def _dug(self, solution: str, pick: random.Random) -> Puzzle:
        """Empty cells down to a drawn number of clues, or until none can be spared."""
        grid, holes = solution, len(solution) - pick.choice(self.clues)
        for cell in pick.sample(range(len(grid)), len(grid)):
            fewer = grid[:cell] + "." + grid[cell + 1 :]
            if fewer.count(".") > holes:
                break
            if len(list(islice(self._solutions(fewer, pick), 2))) == 1:
                grid = fewer
        return Puzzle(grid, solution)

    def _mirrored(self, puzzle: Puzzle, pick: random.Random) -> Puzzle:
        """With its digits, its bands and stacks, and the lines within each, shuffled."""

        def lines(width: int) -> list[int]:
            starts = pick.sample(range(0, self.size, width), self.size // width)
            return [start + line for start in starts for line in pick.sample(range(width), width)]

        rows, columns, digits = lines(2), lines(self.size // 2), "123456"[: self.size]
        renamed = str.maketrans(digits, "".join(pick.sample(digits, self.size)))
        cells = [row * self.size + column for row in rows for column in columns]
        return Puzzle(*("".join(grid[c] for c in cells).translate(renamed) for grid in puzzle))


def write_puzzles(puzzles: Sequence[Puzzle], path: Path) -> str:
    path.write_text("".join(json.dumps(puzzle._asdict()) + "\n" for puzzle in puzzles))
    return str(path)


def share_solved(puzzles: Sequence[Puzzle], answers: Sequence[str]) -> float:
    """An answer counts if it is the solution, and nothing else."""
    return sum(p.answer == answer for p, answer in zip(puzzles, answers, strict=True)) / len(
        puzzles
    )


def _is_held_out(solution: str) -> bool:
    return zlib.crc32(solution.encode()) % _HELD_OUT_ONE_IN == 0
