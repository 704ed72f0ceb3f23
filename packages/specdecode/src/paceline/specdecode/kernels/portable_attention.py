"""Attention over a static cache in plain torch: for devices and head sizes with no kernel."""

import torch
import torch.nn.functional as F
from torch import Tensor


def _positions(places: Tensor, tokens: int) -> Tensor:
    return places[:, 1:] + torch.arange(tokens // len(places), device=places.device)


def store(k: Tensor, v: Tensor, cache: Tensor, places: Tensor) -> None:
    """See `ops.store`."""
    positions = _positions(places, len(k))
    for stored, new in zip(cache, (k, v), strict=True):
        stored[places[:, :1], :, positions] = new.unflatten(0, (len(places), -1))


def attend(
    q: Tensor, cache: Tensor, places: Tensor, scale: float, window: int, causal: bool
) -> Tensor:
    """See `ops.attention`."""
    slots, positions = places[:, 0], _positions(places, len(q))
    # The heads that share keys become extra rows, so that the keys are read once.
    grouped = q.unflatten(0, (len(places), -1)).unflatten(2, (cache.shape[2], -1)).transpose(1, 2)
    row_positions = positions.repeat_interleave(grouped.shape[3], 1)[:, None, :, None]
    distance = row_positions - torch.arange(cache.shape[3], device=q.device)
    ahead = 0 if causal else row_positions[:, :, -1:] - row_positions
    visible = (distance >= -ahead) & (distance.abs() < window)
    out = F.scaled_dot_product_attention(
        grouped.flatten(2, 3), cache[0, slots], cache[1, slots], visible, scale=scale
    )
    return out.unflatten(2, grouped.shape[2:4]).transpose(1, 2).reshape(q.shape).contiguous()
