"""The values that each number format can hold, and rounding to them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
NVFP4_BLOCK = 16
SMALLEST_SCALE = 2.0**-24  # float16 still holds it.


def _e2m1(x: Tensor) -> Tensor:
    """0, 0.5, 1, 1.5, 2, 3, 4 and 6. The step is half the power of two below, and at least 0.5."""
    x = x.clamp(-6, 6)
    step = (x.view(torch.int32) & 0x7F800000).view(torch.float32).clamp_(min=1).mul_(0.5)
    return x.div_(step).round_().mul_(step)


@dataclass(frozen=True)
class Grid:
    snap: Callable[[Tensor], Tensor]  # float32 to the nearest level, ties to even
    top: float  # the level that a largest magnitude is scaled to
    dtype: torch.dtype  # one byte that holds a level times `fineness`
    fineness: int = 1  # A 4-bit level leaves bits for where the weight lay before rounding.

    def __deepcopy__(self, memo: object) -> "Grid":
        return self  # Grids are told apart by identity, in a copy of a model too.


INT8 = Grid(lambda x: x.round().clamp_(-128, 127), 127, torch.int8)
INT4 = Grid(lambda x: x.round().clamp_(-8, 7), 7.5, torch.int8, 16)
E4M3 = Grid(lambda x: x.clamp(-FP8_MAX, FP8_MAX).to(FP8).float(), FP8_MAX, FP8)
E2M1 = Grid(_e2m1, 6, torch.int8, 16)


def block_scales(blocks: Tensor, unit: Tensor) -> Tensor:
    """NVFP4's E4M3 scale of each of `blocks[..., 16]`, in multiples of its tensor's `unit`."""
    return E4M3.snap(blocks.abs().amax(-1, keepdim=True) / (E2M1.top * unit)).clamp_(min=2**-9)


def scaled_levels(x: Tensor, grid: Grid, unit: Tensor | None) -> tuple[Tensor, Tensor]:
    """Activations as float32 levels, and the factor that restores them.

    INT8 takes a scale from each token. E4M3 uses the calibrated `unit`, and E2M1 both that and a
    scale from each block, which is part of the levels.
    """
    x = x.float()
    if unit is None:
        unit = x.abs().amax(-1, keepdim=True).clamp(min=SMALLEST_SCALE) / grid.top
    if grid is not E2M1:
        return grid.snap(x / unit), unit
    blocks = x.unflatten(-1, (-1, NVFP4_BLOCK))
    scales = block_scales(blocks, unit)
    return E2M1.snap(blocks / (scales * unit)).mul_(scales).flatten(-2), unit


def rounded(x: Tensor, grid: Grid, unit: Tensor | None) -> Tensor:
    levels, factor = scaled_levels(x, grid, unit)
    return levels.mul_(factor).to(x.dtype)
