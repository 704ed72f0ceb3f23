"""Float activations times int8 or int4 weights, on a GPU."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor


@triton.jit(do_not_specialize=["rows"])
def kernel(
    x: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    rows: int,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
) -> None:
    """The weights are the left operand, which tensor cores take straight from registers."""
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    column = (tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS))[:, None]
    inputs, own = x + row[:, None].to(tl.int64) * DEPTH, (column % WIDTH).to(tl.int64)
    total = tl.zeros((BLOCK_COLUMNS, BLOCK_ROWS), tl.float32)
    for start in range(0, DEPTH, BLOCK_DEPTH):
        k = start + tl.arange(0, BLOCK_DEPTH)[None, :]
        a = tl.load(inputs + k, (row[:, None] < rows) & (k < DEPTH), 0)
        if GROUP:
            pair = start // 2 + tl.arange(0, BLOCK_DEPTH // 2)[None, :]
            pairs = tl.load(weight + own * (DEPTH // 2) + pair, pair < DEPTH // 2, 0)
            b = tl.interleave(pairs & 15, pairs >> 4).to(tl.int8) - 8
            factor = tl.load(scale + own * (DEPTH // GROUP) + start // GROUP)  # of the whole block
            total += tl.dot(b.to(a.dtype), tl.trans(a), input_precision="ieee") * factor
        else:
            b = tl.load(weight + own * DEPTH + k, k < DEPTH, 0)
            total = tl.dot(b.to(a.dtype), tl.trans(a), total, input_precision="ieee")
    if not GROUP:
        total *= tl.load(scale + own)
    places, real = out + row[None, :].to(tl.int64) * WIDTH + column, row[None, :] < rows
    tl.store(places, total.to(out.dtype.element_ty), real & (column < WIDTH))


class Blocks(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


def _blocks(rows: int, width: int) -> Blocks:
    if rows <= 16:
        return Blocks(16, 32, 256, 4, 4)
    return Blocks(64, 64, 128, 4, 3) if rows <= 128 else Blocks(128, 128, 64, 8, 3)


def matmul(x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    """Return `x @ weight.T`, scaled. The tensors are contiguous.

    Either `weight[out, in]` is int8 with `scale[out]`, or `weight[out, in / 2]` has two levels
    to a byte, each offset by 8, with `scale[out, groups]`.
    """
    (rows, depth), width = x.shape, len(weight)
    group, blocks = depth // scale.shape[1] if scale.ndim == 2 else 0, _blocks(rows, width)
    out = x.new_empty(rows, width)
    grid = triton.cdiv(rows, blocks.rows), triton.cdiv(width, blocks.columns)
    sizes = rows, width, depth, group, *blocks[:2], min(blocks.depth, group or blocks.depth)
    options = {"num_warps": blocks.warps, "num_stages": blocks.stages}
    kernel[grid](x.contiguous(), weight, scale, out, *sizes, **options)
    return out
