"""Which sequences share a packed row."""

from bisect import bisect_left, insort
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from paceline.seqpack.errors import InputError


@dataclass(frozen=True)
class Plan:
    """`bin_of[i]` is the bin of sequence `i`."""

    bin_of: NDArray[np.int64]
    num_bins: int

    def bins(self) -> list[list[int]]:
        """The sequences in each bin, in their given order."""
        members: list[list[int]] = [[] for _ in range(self.num_bins)]
        for item, index in enumerate(self.bin_of.tolist()):
            members[index].append(item)
        return members


def plan(lengths: ArrayLike, capacity: int) -> Plan:
    """Put sequences in bins of `capacity` tokens, longest first, each where it fits most tightly.

    >>> plan([5, 3, 4, 4], capacity=8).bins()
    [[0, 1], [2, 3]]
    """
    sizes = np.asarray(lengths, dtype=np.int64)
    if (misfits := np.flatnonzero((sizes < 1) | (sizes > capacity))).size:
        raise InputError(
            f"Sequence {misfits[0]} has {sizes[misfits[0]]} tokens. "
            f"Lengths must be from 1 to the capacity, {capacity}."
        )
    bin_of, num_bins = np.empty_like(sizes), 0
    open_bins: list[tuple[int, int]] = []  # (room left, bin), sorted
    for item in np.argsort(-sizes, kind="stable"):
        size = int(sizes[item])
        tightest = bisect_left(open_bins, (size, 0))
        if tightest < len(open_bins):
            room, index = open_bins.pop(tightest)
        else:
            room, index, num_bins = capacity, num_bins, num_bins + 1
        bin_of[item] = index
        if room > size:
            insort(open_bins, (room - size, index))
    return Plan(bin_of, num_bins)
