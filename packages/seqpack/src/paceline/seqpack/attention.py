"""Causal attention within each sequence of a packed row, at the cost of those sequences alone."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from paceline.seqpack.batch import boundaries


def packed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Sequence[int],
    *,
    scale: float | None = None,
    window: int | None = None,
    dropout: float = 0.0,
    offsets: tuple[Tensor, int] | None = None,
) -> Tensor:
    """All are `[tokens, heads, size]`. A token sees at most `window` tokens, itself included.

    `offsets` holds the sequences' boundaries and longest length, if they are already at hand.
    """
    q, k = q.to(v.dtype), k.to(v.dtype)  # Under autocast, the rotation has widened them.
    if dropout or not _has_flash_kernel(q, v):
        return _one_by_one(q, k, v, lengths, scale, window, dropout)
    starts, longest = offsets or (boundaries(lengths, q.device), max(lengths))
    sides = (window - 1 if window else -1, 0)
    out = varlen_attn(
        q, k, v, starts, starts, longest, longest, scale=scale, window_size=sides, enable_gqa=True
    )
    assert isinstance(out, Tensor)
    return out


def _has_flash_kernel(q: Tensor, v: Tensor) -> bool:
    size = q.shape[-1]
    fits = q.dtype in (torch.bfloat16, torch.float16) and size == v.shape[-1] <= 256
    return fits and size % 8 == 0 and q.is_cuda and torch.cuda.get_device_capability()[0] >= 8


@torch.compiler.disable  # Each set of lengths would be compiled anew.
def _one_by_one(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Sequence[int],
    scale: float | None,
    window: int | None,
    dropout: float,
) -> Tensor:
    if q.is_cuda:  # There, SDPA would take grouped heads to its kernel of quadratic memory.
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    outputs = []
    for parts in zip(*(x.split(list(lengths)) for x in (q, k, v)), strict=True):
        length, mask = len(parts[0]), None
        if window and length > window:
            mask = q.new_ones(length, length, dtype=torch.bool).tril_().triu_(1 - window)
        query, key, value = (part.transpose(0, 1)[None] for part in parts)
        out = F.scaled_dot_product_attention(
            query, key, value, mask, dropout, is_causal=mask is None, scale=scale, enable_gqa=True
        )
        outputs.append(out[0].transpose(0, 1))
    return torch.cat(outputs)
