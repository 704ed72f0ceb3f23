"""Packing that keeps the order, so that each bin is a stretch of the stream."""

from typing import Any

import numpy as np
from numba import njit


@njit(cache=True, nogil=True)
def cut(sizes: Any, capacity: int, costs: Any, most_cost: float) -> tuple[Any, int]:
    """Start a new bin whenever the next sequence would pass the capacity or `most_cost`."""
    bin_of, num_bins, load, cost = np.empty(len(sizes), np.int32), 1, 0, 0.0
    for item, size in enumerate(sizes):
        if load and (load + size > capacity or cost + costs[item] > most_cost):
            num_bins, load, cost = num_bins + 1, 0, 0.0
        bin_of[item], load, cost = num_bins - 1, load + size, cost + costs[item]
    return bin_of, num_bins


def cut_evenly(sizes: Any, capacity: int, costs: Any, num_bins: int) -> tuple[Any, int]:
    """Cut into at most `num_bins`, with the costliest as cheap as it can be, to a thousandth."""
    low, high = costs.sum() / num_bins, 2 * costs.sum()
    while high > 1.001 * low:
        middle = (low * high) ** 0.5
        fits = cut(sizes, capacity, costs, middle)[1] <= num_bins
        low, high = (low, middle) if fits else (middle, high)
    return cut(sizes, capacity, costs, high)
