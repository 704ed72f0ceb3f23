"""Finding the tokens of a row that repeat the start of another of its sequences.

In a causal model they have the same states, so a system prompt or a list of tools is run once.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_LEAST_SHARE = 0.02  # Below this, gathering costs more than it saves.


class SharedPrefixes(NamedTuple):
    distinct: Tensor  # the row's tokens that have to be run
    source: Tensor  # for each of the row's tokens, the place in `distinct` that has its states


def shared_prefixes(
    sequences: Sequence[Tensor], device: torch.device | str
) -> SharedPrefixes | None:
    """
    >>> found = shared_prefixes([torch.tensor([7, 8, 1]), torch.tensor([7, 8, 2])], "cpu")
    >>> found.distinct.tolist(), found.source.tolist()
    ([0, 1, 2, 5], [0, 1, 2, 0, 1, 3])
    """
    tokens = [sequence.cpu().numpy() for sequence in sequences]
    starts = [0, *accumulate(map(len, tokens))]
    twin = np.arange(starts[-1])
    # In sorted order, a sequence shares the most with the one before it.
    for before, item in pairwise(sorted(range(len(tokens)), key=lambda i: tokens[i].tobytes())):
        most = min(len(tokens[before]), len(tokens[item]))
        same = np.argmin(np.append(tokens[before][:most] == tokens[item][:most], False))
        twin[starts[item] :][:same] = twin[starts[before] :][:same]
    distinct, source = np.unique(twin, return_inverse=True)
    if len(distinct) > (1 - _LEAST_SHARE) * len(twin):
        return None
    return SharedPrefixes(
        *(torch.from_numpy(x).to(device, non_blocking=True) for x in (distinct, source))
    )
