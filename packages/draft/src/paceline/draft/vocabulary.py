"""The tokens that a draft can propose."""

from collections.abc import Iterable

import torch
from torch import Tensor


def frequent_tokens(sequences: Iterable[Tensor], size: int, vocab_size: int) -> Tensor:
    """The `size` commonest token ids, ascending.

    Ties go to the lower id, which in a BPE vocabulary is the commoner token in general text.

    >>> frequent_tokens([torch.tensor([7, 7, 4])], size=3, vocab_size=10).tolist()
    [0, 4, 7]
    """
    counts = torch.bincount(torch.cat(list(sequences)), minlength=vocab_size)
    return counts.argsort(descending=True, stable=True)[:size].sort().values
