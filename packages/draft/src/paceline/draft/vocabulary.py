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
    counts = torch.zeros(vocab_size, dtype=torch.long)
    for tokens in sequences:
        counts.index_add_(0, tokens, torch.ones_like(tokens))
    return counts.argsort(descending=True, stable=True)[:size].sort().values
