"""Attention over the filled part of a static cache, on a CPU.

Both products run on `multiply`. For that, each block of 16 keys is stored transposed, as one
panel, in the bytes that the cache's shape gives to those 16 positions.
"""

from functools import cache
from typing import Any

import numpy as np
from numba import carray, int64, njit, prange
from torch import Tensor

from paceline.specdecode.kernels.native import call, kernel, pointer
from paceline.specdecode.kernels.tile import COLUMNS, LANES, multiply

_TOKENS = 8  # queries in one unit of work


@njit(fastmath={"reassoc", "contract", "nsz", "nnan"})
def _softmax(scores: Any, scale: float, bits: Any) -> None:
    """Softmax in place. `bits` is int32 scratch space of the same length."""
    top = scores[0]
    for i in range(len(scores)):
        top = max(top, scores[i])
    # libm's exp does not vectorize, so split e^x into 2^whole, built from its bits, and a series.
    to_base_2 = np.float32(scale / np.log(2.0))
    for i in range(len(scores)):
        power = max((scores[i] - top) * to_base_2, np.float32(-100))
        whole = np.rint(power)
        rest = (power - whole) * np.float32(np.log(2.0))
        series = np.float32(1)
        for term in range(7, 0, -1):
            series = np.float32(1) + series * rest * np.float32(1 / term)
        scores[i] = series
        bits[i] = (np.int32(whole) + 127) << 23
    powers, total = bits.view(np.float32), np.float32(0)
    for i in range(len(scores)):
        scores[i] *= powers[i]
        total += scores[i]
    inverse = np.float32(1) / total
    for i in range(len(scores)):
        scores[i] *= inverse


@njit
def _attend(q: Any, keys: Any, values: Any, start: int, scale: float, reach: Any) -> Any:
    """Attend from `q[token, head, dim]`, whose first token is at `start`, to one key-value head.

    `reach` is the window, and the end of the later positions that a query may see, or else 0.
    """
    (tokens, heads, dim), (window, open_until) = q.shape, reach
    rows, end = tokens * heads, max(start + tokens, open_until)
    low = max(start + 1 - window, 0) // COLUMNS * COLUMNS
    width = -(-(end - low) // COLUMNS) * COLUMNS
    scores = np.empty((rows, width), np.float32)
    for at in range(0, width, COLUMNS):
        panels = (keys, (low + at) * dim, int64(LANES), LANES * dim)
        multiply((q, int64(0), dim), panels, (scores, at, width), rows, dim, None)
    bits = np.empty(width, np.int32)
    for row in range(rows):
        after = start + row // heads + 1
        first, stop = max(after - window, 0), max(after, min(open_until, after + window - 1))
        _softmax(scores[row, first - low : stop - low], scale, bits)
        scores[row, : first - low] = 0
        scores[row, stop - low :] = 0
    out = np.empty_like(q)
    for at in range(0, dim, COLUMNS):
        panels = (values, low * dim + at, dim, int64(LANES))
        multiply((scores, int64(0), width), panels, (out, at, dim), rows, end - low, None)
    return out


@njit
def _store(k: Any, v: Any, cache: Any, places: Any) -> None:
    length = len(k) // len(places)
    _, kv_heads, dim = k.shape
    for token in range(len(k)):
        slot, position = places[token // length, 0], places[token // length, 1] + token % length
        for head in range(kv_heads):
            keys = cache[0, slot, head].reshape(-1, dim, LANES)
            for d in range(dim):
                keys[position // LANES, d, position % LANES] = k[token, head, d]
                cache[1, slot, head, position, d] = v[token, head, d]


@njit
def _work(item: int, q: Any, cache: Any, places: Any, out: Any, scale: float, sight: Any) -> None:
    """Do one unit of work: up to 8 tokens of one sequence, for one key-value head."""
    length, kv_heads, dim = len(q) // len(places), cache.shape[2], q.shape[2]
    chunks, group = -(-length // _TOKENS), q.shape[1] // kv_heads
    sequence, head = divmod(item // chunks, kv_heads)
    offset = item % chunks * _TOKENS
    slot, start, first = places[sequence, 0], places[sequence, 1], sequence * length + offset
    queries = np.empty((min(_TOKENS, length - offset), group, dim), np.float32)
    for t in range(len(queries)):
        for g in range(group):
            for d in range(dim):
                queries[t, g, d] = q[first + t, head * group + g, d]
    keys, values = cache[0, slot, head], cache[1, slot, head]
    window, causal = sight
    reach = (window, 0 if causal else start + length)
    result = _attend(queries, keys, values, start + offset, scale, reach)
    for t in range(len(queries)):
        for g in range(group):
            for d in range(dim):
                out[first + t, head * group + g, d] = result[t, g, d]


@njit(parallel=True)
def _attention(q: Any, cache: Any, places: Any, out: Any, scale: float, sight: Any) -> None:
    for item in prange(len(places) * cache.shape[2] * -(-(len(q) // len(places)) // _TOKENS)):
        _work(int64(item), q, cache, places, out, scale, sight)


def _stores(
    k: int, v: int, tokens: int,
    sequences: int, places: int, cache: int, slots: int, heads: int, length: int, dim: int,
) -> None:  # fmt: skip
    _store(
        carray(pointer(k), (tokens, heads, dim), np.float32),
        carray(pointer(v), (tokens, heads, dim), np.float32),
        carray(pointer(cache), (2, slots, heads, length, dim), np.float32),
        carray(pointer(places), (sequences, 2), np.int64),
    )


def _attends(
    q: int, out: int, tokens: int, q_heads: int, scale: int, window: int, causal: int,
    sequences: int, places: int, cache: int, slots: int, heads: int, length: int, dim: int,
) -> None:  # fmt: skip
    _attention(
        carray(pointer(q), (tokens, q_heads, dim), np.float32),
        carray(pointer(cache), (2, slots, heads, length, dim), np.float32),
        carray(pointer(places), (sequences, 2), np.int64),
        carray(pointer(out), (tokens, q_heads, dim), np.float32),
        np.int64(scale).view(np.float64),
        (window, causal),
    )


_kernel = cache(kernel)


def _where(cache: Tensor, places: Tensor) -> tuple[Tensor | int, ...]:
    return len(places), places.contiguous(), cache, *cache.shape[1:]


def store(k: Tensor, v: Tensor, cache: Tensor, places: Tensor) -> None:
    """See `ops.store`. The head size and the cache's length must be multiples of 32.

    Nothing is bounds-checked.
    """
    call(_kernel(_stores).address, k.contiguous(), v.contiguous(), len(k), *_where(cache, places))


def attend(
    q: Tensor, cache: Tensor, places: Tensor, scale: float, window: int, causal: bool
) -> Tensor:
    """See `ops.attention`."""
    out, sight = q.new_empty(q.shape), (int(np.float64(scale).view(np.int64)), window, int(causal))
    call(
        _kernel(_attends).address, q.contiguous(), out, *q.shape[:2], *sight, *_where(cache, places)
    )
    return out
