"""Packing on the histogram of the sizes (Krell et al. 2021), so that equal bins are made at once.

A packing is a table of runs. The run `(size, first, end)` puts one sequence of that size in each
of the bins from `first` up to `end`. Its cost follows the distinct sizes, not the sequences.
"""

from heapq import heappop, heappush
from typing import Any

import numpy as np
from numba import njit

_LOW = 2**32 - 1


@njit(cache=True, nogil=True)
def pack(sizes: Any, longest: int, capacity: int, first_fit: bool, exact: bool, bin_of: Any) -> int:
    """Fill `bin_of` in, and return the number of bins. `exact` also tries `_fill_exactly`."""
    counts = np.zeros(longest + 1, np.int64)
    for size in sizes:
        counts[np.uint64(size)] += 1  # Unsigned indices skip the test for negative ones.
    runs, num_bins = _fit_decreasing(counts, len(sizes), capacity, first_fit)
    fewest = -(-(counts * np.arange(longest + 1)).sum() // capacity)
    for from_longest in (True, False):
        # Starting from the shortest pays at about three to a bin, if most sizes are in stock.
        promising = from_longest or (num_bins > 1.01 * fewest and len(sizes) > longest)
        if exact and promising and num_bins > fewest:
            other_runs, other_bins = _fill_exactly(counts.copy(), capacity, from_longest)
            if other_bins < num_bins:
                runs, num_bins = other_runs, other_bins
    _deal(sizes, longest, runs, bin_of)
    return num_bins


@njit(cache=True, nogil=True)
def _add_runs(runs: Any, used: int, size: int, first: int, end: int, copies: int) -> int:
    for row in range(used, used + copies):
        runs[row, 0], runs[row, 1], runs[row, 2] = size, first, end
    return used + copies


@njit(cache=True, nogil=True)
def _fit_decreasing(counts: Any, total: int, capacity: int, first_fit: bool) -> tuple[Any, int]:
    """Longest first, each into the tightest bin that takes it, or the earliest."""
    runs, used, num_bins = np.empty((total, 3), np.int32), 0, 0
    # Bins of equal room are kept as ranges, and a range is known by its first bin.
    ends, rooms = np.empty(total, np.int64), np.empty(total, np.int64)
    # `tight` is a heap of `-room << 32 | first`. Sizes fall, so its ranges may fit later.
    tight, fitting = [0][:0], [0][:0]
    present = np.flatnonzero(counts)
    for size in present[::-1]:
        left = counts[size]
        while left:
            while tight and -(tight[0] >> 32) >= size:
                first = heappop(tight) & _LOW
                if first_fit:
                    heappush(fitting, first)
                else:
                    fitting.append(first)  # It is tighter than all before it, so a stack will do.
            if fitting:
                first = heappop(fitting) if first_fit else fitting.pop()
                end, room = ends[first], rooms[first]
            else:
                first, room = num_bins, capacity
                end = num_bins = first - (-left // (capacity // size))
            copies = min(room // size, left)
            filled = first + min(left // copies, end - first)
            used = _add_runs(runs, used, size, first, filled, copies)
            left -= copies * (filled - first)
            for start, stop, spare in ((first, filled, room - copies * size), (filled, end, room)):
                if start < stop and spare >= present[0]:
                    ends[start], rooms[start] = stop, spare
                    heappush(tight, -spare << 32 | start)
    return runs[:used], num_bins


@njit(cache=True, nogil=True)
def _largest(counts: Any, below: Any, limit: int) -> int:
    """The largest size in stock that is at most `limit`, or 0. `below` skips what has run out."""
    size = max(min(limit, len(below) - 1), 0)
    while size and not counts[size]:
        if not counts[below[size]]:
            below[size] = below[below[size]]
        size = below[size]
    return size


@njit(cache=True, nogil=True)
def _next_size(counts: Any, below: Any, room: int, tries: int) -> int:
    """A size that fills `room`, alone or with one more. Failing that, the largest that fits."""
    largest = _largest(counts, below, room)
    if largest == room:
        return largest
    size = _largest(counts, below, room // 2)  # Middling sizes first: small ones fill any gap.
    for _ in range(tries):
        if not size or room - size > largest:
            break
        if counts[room - size] > (2 * size == room):
            return size
        size = _largest(counts, below, size - 1)
    return largest


@njit(cache=True, nogil=True)
def _fill_exactly(counts: Any, capacity: int, from_longest: bool) -> tuple[Any, int]:
    """Fill one bin to the brim, repeat it while the stock lasts, and go on. Empties `counts`."""
    total, shortest = counts.sum(), 1
    runs, used, num_bins = np.empty((total, 3), np.int32), 0, 0
    below, taken = np.zeros(len(counts), np.int64), np.zeros(len(counts), np.int64)
    for size in range(1, len(counts)):
        below[size] = size - 1 if counts[size - 1] else below[size - 1]
    chosen = np.empty(len(counts), np.int64)
    tries = 16 + 8 * total // np.count_nonzero(
        counts
    )  # This keeps the search linear in the sequences.
    while _largest(counts, below, capacity):
        while not counts[shortest]:
            shortest += 1
        size = _largest(counts, below, capacity) if from_longest else shortest
        room, kinds = capacity, 0
        while size:
            copies = max(min(room // size - 2, counts[size]), 1) if kinds else 1
            if not taken[size]:
                chosen[kinds] = size
                kinds += 1
            taken[size] += copies
            counts[size] -= copies
            room -= copies * size
            size = _next_size(counts, below, room, tries)
        again = total
        for size in chosen[:kinds]:
            again = min(again, counts[size] // taken[size])
        for size in chosen[:kinds]:
            used = _add_runs(runs, used, size, num_bins, num_bins + again + 1, taken[size])
            counts[size] -= again * taken[size]
            taken[size] = 0
        num_bins += again + 1
    return runs[:used], num_bins


@njit(cache=True, nogil=True)
def _deal(sizes: Any, longest: int, runs: Any, bin_of: Any) -> None:
    """Give each sequence the next free place in the runs of its size."""
    cursors = np.zeros((longest + 1, 4), np.int32)  # next bin, end of its run, next run, unused
    following = np.empty(len(runs), np.int32)
    for run in range(len(runs) - 1, -1, -1):
        following[run] = cursors[runs[run, 0], 2]
        cursors[runs[run, 0], 2] = run
    for item, signed in enumerate(sizes):
        size = np.uint64(signed)
        if cursors[size, 0] == cursors[size, 1]:
            run = cursors[size, 2]
            cursors[size, 0], cursors[size, 1] = runs[run, 1], runs[run, 2]
            cursors[size, 2] = following[run]
        bin_of[item] = cursors[size, 0]
        cursors[size, 0] += 1
