"""Attention over a static cache in plain torch: for GPUs, and head sizes with no CPU kernel."""

import torch
import torch.nn.functional as F
from torch import Tensor


def attention(
    q: Tensor, k: Tensor, v: Tensor, cache: Tensor, places: Tensor, scale: float, window: int
) -> Tensor:
    """See `ops.attention`."""
    sequences, (slots, starts) = len(places), places.unbind(1)
    positions = starts[:, None] + torch.arange(len(q) // sequences, device=q.device)
    for stored, new in zip(cache, (k, v), strict=True):
        stored[slots[:, None], :, positions] = new.unflatten(0, (sequences, -1))
    # The heads that share keys become extra rows, so that the keys are read once.
    grouped = q.unflatten(0, (sequences, -1)).unflatten(2, (k.shape[1], -1)).transpose(1, 2)
    row_positions = positions.repeat_interleave(grouped.shape[3], 1)[:, None, :, None]
    distance = row_positions - torch.arange(cache.shape[3], device=q.device)
    visible = (distance >= 0) & (distance < window)
    out = F.scaled_dot_product_attention(
        grouped.flatten(2, 3), cache[0, slots], cache[1, slots], visible, scale=scale
    )
    return out.unflatten(2, grouped.shape[2:4]).transpose(1, 2).reshape(q.shape).contiguous()
