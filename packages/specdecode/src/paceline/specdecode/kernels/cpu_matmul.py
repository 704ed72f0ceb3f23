"""Float32 activations times int8, bfloat16 or float32 weights, on a CPU."""

from typing import Any

import torch
import torch.nn.functional as F
from numba import int64, njit, prange
from torch import Tensor

from paceline.specdecode.kernels.tile import COLUMNS, LANES, ROWS, multiply

_L2_FLOATS = 64 * 1024  # activations that stay in a core's cache while the weights stream past


def to_panels(weight: Tensor) -> Tensor:
    """Lay `[out, in]` out as `[out / 16, in, 16]`, padded to whole tiles, to be read in order."""
    if weight.dtype == torch.bfloat16:
        weight = weight.view(torch.int16)
    elif weight.dtype != torch.int8:
        weight = weight.float()
    padded = F.pad(weight, (0, 0, 0, -len(weight) % COLUMNS))
    return padded.unflatten(0, (-1, LANES)).transpose(1, 2).contiguous()


@njit(cache=True, nogil=True, parallel=True)
def _matmul(x: Any, panels: Any, out: Any) -> None:
    rows, depth = x.shape
    width, panel_size = out.shape[1], depth * LANES
    blocks = -(-rows // (max(_L2_FLOATS // depth // ROWS, 4) * ROWS))
    for block in range(blocks):
        first, last = rows * block // blocks, rows * (block + 1) // blocks
        for tile in prange(width // COLUMNS):
            column = int64(tile) * COLUMNS
            multiply(
                (x, first * depth, depth),
                (panels, column * depth, LANES, panel_size),
                (out, first * width + column, width),
                last - first,
                depth,
            )


def matmul(x: Tensor, panels: Tensor) -> Tensor:
    """Return `[rows, in]` times the weights in `panels`, their padding included."""
    rows, depth = x.shape
    if depth != panels.shape[1] or x.dtype != torch.float32:
        raise ValueError(f"expected float32 rows of {panels.shape[1]}, got {x.dtype} of {depth}")
    out = x.new_empty(rows, panels.shape[0] * LANES)
    _matmul(x.contiguous().numpy(), panels.numpy(), out.numpy())
    return out
