"""Float32 activations times int4, int8, bfloat16 or float32 weights, on a CPU."""

from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numba import carray, int64, njit, prange
from torch import Tensor

from paceline.specdecode.kernels.native import call, kernel, pointer
from paceline.specdecode.kernels.tile import COLUMNS, LANES, NIBBLE_PLACES, ROWS, multiply

_STORED = {torch.int8: np.int8, torch.int16: np.int16, torch.float32: np.float32}
_L2_FLOATS = 64 * 1024  # activations that stay in a core's cache while the weights stream past


def to_panels(weight: Tensor) -> Tensor:
    """Lay `[out, in]` out as `[out / 16, in, 16]`, padded to whole tiles, to be read in order."""
    if weight.dtype == torch.bfloat16:
        weight = weight.view(torch.int16)
    elif weight.dtype != torch.int8:
        weight = weight.float()
    if missing := -len(weight) % COLUMNS:
        weight = F.pad(weight, (0, 0, 0, missing))
    return weight.unflatten(0, (-1, LANES)).transpose(1, 2).contiguous()


def to_int4_panels(levels: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Bytes `[out / 32, in, 16]` and scales `[out / 32, groups, 32]`, from `[out, ...]` of each."""
    low, high = to_panels(levels).unflatten(0, (-1, 2)).unbind(1)
    factors = to_panels(scales).unflatten(0, (-1, 2)).transpose(1, 2)
    factors = factors / torch.tensor(NIBBLE_PLACES)[:, None]
    return (low & 15) | high << 4, factors.flatten(2).contiguous()


@njit(parallel=True)
def _matmul(x: Any, panels: Any, out: Any, scales: Any, shift: int) -> None:
    rows, depth = x.shape
    width, panel_size = out.shape[1], depth * LANES
    tile_size = panels.size // (width // COLUMNS)
    blocks = -(-rows // (max(_L2_FLOATS // depth // ROWS, 4) * ROWS))
    for block in range(blocks):
        first, last = rows * block // blocks, rows * (block + 1) // blocks
        for tile in prange(width // COLUMNS):
            column = int64(tile) * COLUMNS
            rows_in, rows_out = (x, first * depth, depth), (out, first * width + column, width)
            weights = panels, int64(tile) * tile_size, LANES, panel_size
            if scales is None:
                multiply(rows_in, weights, rows_out, last - first, depth, None)
            else:
                factors = scales, column * (depth >> shift), shift
                multiply(rows_in, weights, rows_out, last - first, depth, factors)


@cache
def _kernel(stored: Any, packed: bool) -> Any:
    def product(
        x: int, panels: int, out: int, rows: int, depth: int, width: int, scales: int, shift: int
    ) -> None:
        inputs = carray(pointer(x), (rows, depth), np.float32)
        outputs = carray(pointer(out), (rows, width), np.float32)
        weights = carray(pointer(panels), depth * width >> packed, stored)
        if packed:
            factors = carray(pointer(scales), width * (depth >> shift), np.float32)
            _matmul(inputs, weights, outputs, factors, shift)
        else:
            _matmul(inputs, weights, outputs, None, shift)

    return kernel(product)


def _run(x: Tensor, panels: Tensor, width: int, scales: Tensor | int, shift: int) -> Tensor:
    rows, depth = x.shape
    if depth != panels.shape[1] or x.dtype != torch.float32:
        raise ValueError(f"expected float32 rows of {panels.shape[1]}, got {x.dtype} of {depth}")
    out, code = x.new_empty(rows, width), _kernel(_STORED[panels.dtype], bool(shift))
    call(code.address, x.contiguous(), panels, out, rows, depth, width, scales, shift)
    return out


def matmul(x: Tensor, panels: Tensor) -> Tensor:
    """Return `[rows, in]` times the weights in `panels`, their padding included."""
    return _run(x, panels, panels.shape[0] * LANES, 0, 0)


def int4_matmul(x: Tensor, panels: Tensor, scales: Tensor) -> Tensor:
    """The same for what `to_int4_panels` gave. A group's size is a power of two."""
    shift = (panels.shape[1] // scales.shape[1]).bit_length() - 1
    return _run(x, panels, panels.shape[0] * COLUMNS, scales, shift)
