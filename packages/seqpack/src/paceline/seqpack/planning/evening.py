"""Reshaping a packing for several ranks: more bins, and bins of equal cost."""

from heapq import heapify, heappop, heappush, heapreplace
from typing import Any

import numpy as np
from numba import njit

_ROUNDS = 48
_CANDIDATES = 24  # sequences of each bin that one exchange looks at


@njit(cache=True, nogil=True)
def group(bin_of: Any, num_bins: int) -> tuple[Any, Any]:
    """Sort by bin, stably. Bin `b` holds `members[starts[b] : starts[b + 1]]`."""
    starts = np.zeros(num_bins + 1, np.int64)
    for index in bin_of:
        starts[index + 1] += 1
    starts = starts.cumsum()
    members, ends = np.empty(len(bin_of), np.int64), starts[:-1].copy()
    for item, index in enumerate(bin_of):
        members[ends[index]] = item
        ends[index] += 1
    return members, starts


@njit(cache=True, nogil=True)
def split(bin_of: Any, num_bins: int, wanted: int) -> Any:
    """Divide the bins with the most sequences until there are `wanted`, keeping their order."""
    counts, pieces = np.bincount(bin_of), np.ones(num_bins, np.int64)
    fullest = [(-float(counts[index]), index) for index in range(num_bins)]
    heapify(fullest)
    for _ in range(wanted - num_bins):
        index = fullest[0][1]
        pieces[index] += 1
        heapreplace(fullest, (-counts[index] / pieces[index], index))
    firsts, seen = pieces.cumsum() - pieces, np.zeros(num_bins, np.int64)
    result = np.empty_like(bin_of)
    for item, index in enumerate(bin_of):
        result[item] = firsts[index] + seen[index] * pieces[index] // counts[index]
        seen[index] += 1
    return result


@njit(cache=True, nogil=True)
def spread(sizes: Any, capacity: int, costs: Any, num_bins: int) -> Any:
    """Costliest first, each into the cheapest bin with room. Empty if one finds no room."""
    bin_of = np.empty(len(sizes), np.int32)
    fitting = [(0.0, index, capacity) for index in range(num_bins)]  # (cost, bin, room)
    tight = [(0, 0, 0.0) for _ in range(0)]  # (-room, bin, cost)
    for item in np.argsort(-costs, kind="mergesort"):
        while tight and -tight[0][0] >= sizes[item]:
            less, index, cost = heappop(tight)
            heappush(fitting, (cost, index, -less))
        while fitting and fitting[0][2] < sizes[item]:
            cost, index, room = heappop(fitting)
            heappush(tight, (-room, index, cost))
        if not fitting:
            return bin_of[:0]
        cost, index, room = fitting[0]
        heapreplace(fitting, (cost + costs[item], index, room - sizes[item]))
        bin_of[item] = index
    return bin_of


@njit(cache=True, nogil=True)
def exchange(bin_of: Any, num_bins: int, sizes: Any, capacity: int, costs: Any) -> None:
    """Pair costly bins with cheap ones, and make the move or swap that evens each pair most."""
    half = num_bins // 2
    for turn in range(_ROUNDS):
        members, starts = group(bin_of, num_bins)
        loads, totals = np.bincount(bin_of, sizes), np.bincount(bin_of, costs)
        ranked = np.argsort(totals, kind="mergesort")
        for pair in range(half):
            costly, cheap = ranked[-1 - pair], ranked[(pair + turn * turn) % half]
            gap = best = totals[costly] - totals[cheap]
            given = taken = -1
            offers = members[starts[cheap] : starts[cheap + 1]][:_CANDIDATES]
            for item in members[starts[costly] : starts[costly + 1]][:_CANDIDATES]:
                for place in range(-1, len(offers)):  # -1 takes nothing back
                    size, cost = sizes[item], costs[item]
                    if place >= 0:
                        size, cost = size - sizes[offers[place]], cost - costs[offers[place]]
                    if abs(gap - 2 * cost) < best and loads[cheap] + size <= capacity:
                        best, given = abs(gap - 2 * cost), item
                        taken = offers[place] if place >= 0 else -1
            if given >= 0:
                bin_of[given] = cheap
            if taken >= 0:
                bin_of[taken] = costly
