"""`plan`, its options and its result."""

from array import array
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from numbers import Integral
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from paceline.seqpack.errors import InputError
from paceline.seqpack.planning import evening, histogram, in_order

Strategy = Literal["fewest", "best_fit", "first_fit"]
LONGEST = 2**24
_LINEAR_COST = 24576  # verl's figure: six times a hidden size of 4,096
_STRATEGIES = get_args(Strategy)


def attention_cost(lengths: ArrayLike) -> NDArray[np.float64]:
    """The work of a transformer on sequences of these lengths, in arbitrary units."""
    sizes = np.asarray(lengths, np.float64)
    return sizes * (sizes + _LINEAR_COST)


@dataclass(frozen=True, eq=False)
class Plan:
    """`bin_of[i]` is the bin of sequence `i`. No bin is empty."""

    bin_of: NDArray[np.int32]
    num_bins: int

    def bins(self) -> list[list[int]]:
        """The sequences in each bin, in their given order."""
        members, starts = (part.tolist() for part in self.grouped())
        return [members[start:end] for start, end in pairwise(starts)]

    def grouped(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """`bins` as two arrays: bin `b` holds `members[starts[b] : starts[b + 1]]`."""
        return evening.group(self.bin_of, self.num_bins)

    def ranks(self, lengths: ArrayLike, count: int) -> list[list[int]]:
        """Deal the bins to `count` ranks: equally many each, of nearly equal attention cost."""
        if count < 1 or self.num_bins % count:
            raise InputError(
                f"{self.num_bins} bins cannot go to {count} ranks. Plan with bin_multiple={count}."
            )
        costs = np.bincount(self.bin_of, attention_cost(lengths))
        ones, each = np.ones(self.num_bins, np.int64), self.num_bins // count
        rank_of = evening.spread(ones, each, costs, count)
        evening.exchange(rank_of, count, ones, each, costs)
        return Plan(rank_of, count).bins()


def plan(
    lengths: ArrayLike,
    capacity: int,
    *,
    strategy: Strategy = "fewest",
    length_multiple: int = 1,
    bin_multiple: int = 1,
    balance: bool = False,
    keep_order: bool = False,
    seed: int | None = None,
) -> Plan:
    """Put sequences in bins of `capacity` tokens. The same arguments give the same plan.

    - `strategy`: best-fit or first-fit decreasing. `fewest` never has more bins than `best_fit`.
    - `length_multiple`: each sequence takes the room that it needs once padded to this.
    - `bin_multiple`: the number of bins divides by this, such as the data-parallel size.
    - `balance`: even out the bins' `attention_cost`, with no more bins.
    - `keep_order`: each bin is a stretch of the input, and bins follow each other.
    - `seed`: shuffle the sequences first, and the bins afterwards.

    >>> plan([5, 3, 4, 4], capacity=8).bins()
    [[0, 1], [2, 3]]
    >>> plan([5, 4, 3, 4], capacity=8, keep_order=True).bins()
    [[0], [1, 2], [3]]
    """
    _check_counts(capacity=capacity, length_multiple=length_multiple, bin_multiple=bin_multiple)
    if strategy not in _STRATEGIES:
        raise InputError(f"There is no strategy {strategy!r}. Use one of {_STRATEGIES}.")
    if keep_order and seed is not None:
        raise InputError("A seed shuffles the sequences, so it cannot go with keep_order.")
    sizes, longest = _sizes(lengths, capacity, length_multiple)
    if not len(sizes):
        return Plan(np.empty(0, np.int32), 0)
    capacity = min(int(capacity), 2**31 - 1)
    if seed is not None:
        random = np.random.default_rng(seed)
        order = random.permutation(len(sizes))
        sizes = sizes[order]

    if keep_order:
        bin_of, num_bins = in_order.cut(sizes, capacity, sizes, np.inf)
    else:
        bin_of = np.empty(len(sizes), np.int32)  # NumPy asks for huge pages, and Numba does not.
        first_fit, exact = strategy == "first_fit", strategy == "fewest"
        num_bins = histogram.pack(sizes, longest, capacity, first_fit, exact, bin_of)
    wanted = num_bins + -num_bins % int(bin_multiple)
    if wanted > len(sizes):
        raise InputError(
            f"{len(sizes)} sequences cannot fill {wanted} bins, the next multiple of "
            f"{bin_multiple}. Give more sequences, or a larger capacity."
        )
    if balance and keep_order:
        bin_of, num_bins = in_order.cut_evenly(sizes, capacity, attention_cost(sizes), wanted)
    if wanted > num_bins:
        bin_of = evening.split(bin_of, num_bins, wanted)
    if balance and not keep_order:
        bin_of = _balanced(bin_of, wanted, sizes.astype(np.int64), capacity)

    if seed is not None:
        bin_of[order] = random.permutation(wanted)[bin_of]
    return Plan(bin_of, wanted)


def _balanced(bin_of: Any, num_bins: int, sizes: Any, capacity: int) -> Any:
    costs = attention_cost(sizes)
    starts = (evening.spread(sizes, capacity, costs, num_bins), bin_of)
    best = min((s for s in starts if len(s)), key=lambda s: np.bincount(s, costs).max())
    evening.exchange(best, num_bins, sizes, capacity, costs)
    return best


def _check_counts(**values: object) -> None:
    for name, value in values.items():
        if not isinstance(value, int | Integral) or value < 1:
            raise InputError(f"{name} must be a whole number above zero, not {value!r}.")


def _sizes(lengths: Any, capacity: int, multiple: int) -> tuple[Any, int]:
    """The padded lengths, and the longest of them."""
    if isinstance(lengths, list):
        with suppress(TypeError, OverflowError):  # Reported below.
            lengths = array("I", lengths)  # Four times as fast as NumPy's conversion.
    try:
        sizes = np.asarray(lengths.cpu() if hasattr(lengths, "cpu") else lengths)
    except ValueError as error:
        raise InputError("Lengths must be a flat list of whole numbers.") from error
    if not sizes.size:
        return sizes, 0
    if sizes.ndim != 1 or sizes.dtype.kind not in "iu":
        raise InputError(
            f"Lengths must be a flat list of whole numbers, not {sizes.dtype}{list(sizes.shape)}."
        )
    most, longest = min(capacity // multiple * multiple, LONGEST), int(sizes.max())
    if sizes.min() < 1 or longest > most:
        item = np.flatnonzero((sizes < 1) | (sizes > most))[0]
        padded = f", and must fit it once padded to a multiple of {multiple}" * (multiple > 1)
        raise InputError(
            f"Sequence {item} has {sizes[item]} tokens. Lengths must be from 1 to {most}: "
            f"the capacity is {capacity}{padded}."
        )
    if multiple > 1:
        return -(-sizes.astype(np.int64) // multiple) * multiple, longest + -longest % multiple
    # Each type of array is compiled apart, so there are only two.
    sizes = sizes.view(np.int32) if sizes.dtype == np.uint32 else sizes
    return np.require(
        sizes, sizes.dtype if sizes.dtype == np.int32 else np.int64, ["C", "W"]
    ), longest
