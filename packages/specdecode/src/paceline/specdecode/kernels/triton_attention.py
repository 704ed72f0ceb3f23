"""Attention over the filled part of a static cache, on a GPU.

No launch depends on the values in `places`, so a CUDA graph can replay it at any position.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_PROGRAMS = 256  # enough to fill a large GPU. With fewer, several share a sequence's keys.
_SHORTEST_PART = 128  # of the cache, that is worth a program of its own


@triton.jit(do_not_specialize=["length", "capacity"])
def _store(
    k: tl.tensor,
    v: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    places: tl.tensor,
    length: int,
    capacity: int,
    SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    token, head, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    place, dim = places + 2 * (token // length), tl.arange(0, BLOCK_SIZE)
    position = tl.load(place + 1) + token % length
    source = (token * heads + head) * SIZE + dim
    target = ((tl.load(place) * heads + head) * capacity + position) * SIZE + dim
    tl.store(keys + target, tl.load(k + source, dim < SIZE), dim < SIZE)
    tl.store(values + target, tl.load(v + source, dim < SIZE), dim < SIZE)


@triton.jit(do_not_specialize=["window", "length", "capacity"])
def _attend(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    places: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    scale: float,
    window: int,
    length: int,
    capacity: int,
    CAUSAL: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """A row is a token and one of the heads that share these keys, which are then read once."""
    head, heads = tl.program_id(1), tl.num_programs(1)
    part, parts = tl.program_id(2), tl.num_programs(2)
    blocks = tl.cdiv(length * GROUP, BLOCK_ROWS)
    sequence, first_row = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BLOCK_ROWS
    slot, start = tl.load(places + 2 * sequence), tl.load(places + 2 * sequence + 1).to(tl.int32)
    row, dim = first_row + tl.arange(0, BLOCK_ROWS), tl.arange(0, BLOCK_SIZE)[None, :]
    index = ((sequence * length + row // GROUP) * heads + head) * GROUP + row % GROUP
    real = (row < length * GROUP)[:, None] & (dim < SIZE)
    queries = tl.load(q + index[:, None] * SIZE + dim, real, 0)

    low, high = tl.maximum(start + first_row // GROUP + 1 - window, 0), start + length
    if CAUSAL:
        high = tl.minimum(high, start + (first_row + BLOCK_ROWS - 1) // GROUP + 1)
    share = tl.cdiv(high - low, parts * BLOCK_KEYS) * BLOCK_KEYS
    low += part * share
    high = tl.minimum(high, low + share)

    base = (slot * heads + head) * capacity * SIZE
    top = tl.full((BLOCK_ROWS,), -1e30, tl.float32)  # finite, for a row that sees nothing here
    total = tl.zeros((BLOCK_ROWS,), tl.float32)
    mixed = tl.zeros((BLOCK_ROWS, BLOCK_SIZE), tl.float32)
    for at in range(low, high, BLOCK_KEYS):
        key = at + tl.arange(0, BLOCK_KEYS)
        offsets, filled = key[:, None] * SIZE + dim, (key[:, None] < high) & (dim < SIZE)
        k = tl.load(keys + base + offsets, filled, 0)
        distance = (start + row // GROUP)[:, None] - key[None, :]
        visible = (key[None, :] < high) & (tl.abs(distance) < window)
        if CAUSAL:
            visible &= distance >= 0
        scores = tl.dot(queries, tl.trans(k), input_precision="ieee") * scale
        scores = tl.where(visible, scores, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, fading = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        v = tl.load(values + base + offsets, filled, 0)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * fading[:, None], input_precision="ieee")
        top, total = higher, total * fading + tl.sum(weights, 1)
    total, index = tl.maximum(total, 1e-30), index * parts + part
    result = (mixed / total[:, None]).to(out.dtype.element_ty)
    tl.store(out + index[:, None] * SIZE + dim, result, real)
    tl.store(log_sums + index, top + tl.log(total), row < length * GROUP)


@triton.jit
def _join(
    parts: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    PARTS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    index, dim = tl.program_id(0) * PARTS + tl.arange(0, PARTS), tl.arange(0, BLOCK_SIZE)
    logs = tl.load(log_sums + index)
    weights = tl.exp(logs - tl.max(logs))
    rows = tl.load(parts + index[:, None] * SIZE + dim[None, :], dim[None, :] < SIZE, 0)
    result = tl.sum(rows * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + tl.program_id(0) * SIZE + dim, result.to(out.dtype.element_ty), dim < SIZE)


def _sizes(cache: Tensor) -> tuple[int, int]:
    return cache.shape[-1], max(triton.next_power_of_2(cache.shape[-1]), 16)


def store(k: Tensor, v: Tensor, cache: Tensor, places: Tensor) -> None:
    """See `ops.store`. Nothing is bounds-checked."""
    where = *cache, places.contiguous(), len(k) // len(places), cache.shape[3]
    _store[k.shape[:2]](k.contiguous(), v.contiguous(), *where, *_sizes(cache), num_warps=1)


def attend(
    q: Tensor, cache: Tensor, places: Tensor, scale: float, window: int, causal: bool
) -> Tensor:
    """See `ops.attention`."""
    (heads, capacity, size), length = cache.shape[2:], len(q) // len(places)
    group, narrow = q.shape[1] // heads, size * q.itemsize <= 256  # Shared memory bounds a block.
    blocks = 64 if length * group > 32 and narrow else 16, 64 if narrow else 16
    programs = len(places) * triton.cdiv(length * group, blocks[0])
    most = min(_PROGRAMS // (programs * heads), capacity // _SHORTEST_PART)
    parts, out = triton.next_power_of_2(max(most, 1) + 1) // 2, q.new_empty(q.shape)
    log_sums = q.new_empty(*q.shape[:2], parts, dtype=torch.float32)
    partial = out if parts == 1 else log_sums.new_empty(*log_sums.shape, size)
    tensors = q.contiguous(), *cache, places.contiguous(), partial, log_sums
    sight = scale, min(window, 2**30), length, capacity, causal
    _attend[programs, heads, parts](*tensors, *sight, group, *_sizes(cache), *blocks, num_stages=2)
    if parts > 1:
        _join[(q.shape[:2].numel(),)](partial, log_sums, out, parts, *_sizes(cache), num_warps=1)
    return out
