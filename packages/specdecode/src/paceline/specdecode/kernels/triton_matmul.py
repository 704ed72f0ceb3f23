"""Float activations times int8 or int4 weights, on a GPU."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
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
    row = (tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None]
    column = (tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS))[None, :]
    total = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    for start in range(0, DEPTH, BLOCK_DEPTH):
        k = start + tl.arange(0, BLOCK_DEPTH)
        a = tl.load(x + row * DEPTH + k[None, :], (row < rows) & (k[None, :] < DEPTH), 0)
        inside = (column < WIDTH) & (k[:, None] < DEPTH)
        if GROUP:  # A block lies within one group.
            pairs = tl.load(weight + column * (DEPTH // 2) + k[:, None] // 2, inside, 0)
            b = ((pairs.to(tl.int32) >> (k[:, None] % 2 * 4)) & 15) - 8
            factor = tl.load(scale + column * (DEPTH // GROUP) + start // GROUP, column < WIDTH, 0)
            total += tl.dot(a, b.to(a.dtype), input_precision="ieee") * factor
        else:
            b = tl.load(weight + column * DEPTH + k[:, None], inside, 0)
            total = tl.dot(a, b.to(a.dtype), total, input_precision="ieee")
    if not GROUP:
        total *= tl.load(scale + column, column < WIDTH, 0)
    result = total.to(out.dtype.element_ty)
    tl.store(out + row * WIDTH + column, result, (row < rows) & (column < WIDTH))


def matmul(x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    """Return `x @ weight.T`, scaled. The tensors are contiguous.

    Either `weight[out, in]` is int8 with `scale[out]`, or `weight[out, in / 2]` has two levels
    to a byte, each offset by 8, with `scale[out, groups]`.
    """
    (rows, depth), width = x.shape, len(weight)
    group = depth // scale.shape[1] if scale.ndim == 2 else 0
    # Few rows are bound by memory: narrow blocks put more of the GPU to reading it.
    blocks = (16, 32, group or 128) if rows <= 16 else (64, 64, min(group or 64, 64))
    out = x.new_empty(rows, width)
    grid = triton.cdiv(rows, blocks[0]), triton.cdiv(width, blocks[1])
    kernel[grid](x.contiguous(), weight, scale, out, rows, width, depth, group, *blocks)
    return out
