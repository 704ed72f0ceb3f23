"""Tokenized examples that stay on disk, and what becomes of those that are too long."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Literal, get_args

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from paceline.seqpack.batch import Example
from paceline.seqpack.errors import InputError
from paceline.seqpack.planning import plan

Overlong = Literal["split", "drop", "truncate", "error"]


@dataclass(frozen=True, eq=False)
class Examples:
    """A sequence of `Example`s, as stretches of two memory-mapped arrays."""

    tokens: NDArray[np.uint32]
    mask: NDArray[np.bool_]
    starts: NDArray[np.int64]
    lengths: NDArray[np.int64]
    scored_lengths: NDArray[np.int64]  # An example's first token is never scored.
    is_text: NDArray[np.bool_]
    files: Sequence[Path]
    notes: Mapping[str, int]  # what was left out or changed, and how often
    digest: str  # of the tokens and masks as they were read, before `fit` and `select`

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> Example:
        span = slice(self.starts[index], self.starts[index] + self.lengths[index])
        ids, mask = self.tokens[span].astype(np.int64), np.array(self.mask[span])
        return Example(torch.from_numpy(ids), torch.from_numpy(mask))

    def __iter__(self) -> Iterator[Example]:
        return map(self.__getitem__, range(len(self)))

    def select(self, which: ArrayLike) -> "Examples":
        """The examples at these indices, or under this boolean mask."""
        at = np.asarray(which)
        return replace(
            self,
            starts=self.starts[at],
            lengths=self.lengths[at],
            scored_lengths=self.scored_lengths[at],
            is_text=self.is_text[at],
        )

    def fit(self, longest: int, overlong: Overlong = "split") -> "Examples":
        """Apply a policy to the examples over `longest` tokens, and count them in `notes`.

        `split` cuts plain text into pieces. It leaves a chat out, whose later pieces would be
        answers to no question. `drop` leaves both out, and `truncate` keeps the start of both.
        """
        if overlong not in get_args(Overlong) or longest < 1:
            raise InputError(
                f"Expected a length above zero and one of {get_args(Overlong)}, "
                f"but got {longest} and {overlong!r}."
            )
        over = np.flatnonzero(self.lengths > longest)
        if len(over) and overlong == "error":
            raise InputError(
                f"{len(over)} samples are over {longest} tokens, and the longest has "
                f"{self.lengths.max()}. Raise the capacity, or choose another overlong policy."
            )
        pieces, notes = np.ones(len(self), np.int64), dict(self.notes)
        for item in over:
            length = self.lengths[item]
            if overlong == "truncate":
                fate = "cut short"
            elif overlong == "split" and self.is_text[item]:
                fate, pieces[item] = "split into pieces", -(-length // longest)
            else:
                fate, pieces[item] = "left out", 0
            note = f"Samples over {longest:,} tokens, {fate} (overlong={overlong})"
            notes[note] = notes.get(note, 0) + 1

        source = np.repeat(np.arange(len(self)), pieces)
        offsets = (np.arange(len(source)) - (pieces.cumsum() - pieces)[source]) * longest
        starts = self.starts[source] + offsets
        lengths = np.minimum(self.lengths[source] - offsets, longest)
        scored = self.scored_lengths[source]
        for piece in np.flatnonzero(self.lengths[source] > longest):
            scored[piece] = self.mask[starts[piece] + 1 : starts[piece] + lengths[piece]].sum()
        kept = self.select(source)
        return replace(kept, starts=starts, lengths=lengths, scored_lengths=scored, notes=notes)

    def rows(self, capacity: int, seed: int | None = None) -> Iterator[list[int]]:
        """The indices of each packed row's examples, for one pass. A seed shuffles them."""
        members, starts = plan(self.lengths, capacity, seed=seed).grouped()
        return (members[start:end].tolist() for start, end in pairwise(starts))
