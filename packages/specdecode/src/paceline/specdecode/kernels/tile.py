"""The inner loop of every CPU matrix product: a few rows times 32 columns, held in registers.

It is written as LLVM vector code, which lowers to AVX2, AVX-512 or NEON. Weights are widened to
float32 in registers, so memory is read at their stored width. Each output adds its terms in
order of depth whatever the number of rows, so a token's result never depends on its batch.

Numba's cache does not see a change here from the modules that call it: delete their `.nbi` files.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

LANES = 16  # columns in a panel
COLUMNS = 2 * LANES  # columns in a tile
NIBBLE_PLACES = 2.0**28, 2.0**4  # what `_load_nibbles` leaves each panel's levels times
ROWS = 6  # 6 rows of one panel are 12 of AVX2's 16 registers

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INT32 = ir.IntType(32)
_INTS = ir.VectorType(_INT32, LANES)


def _load_weights(builder: Any, pointer: Any) -> Any:
    """Load one panel row as float32. NumPy has no bfloat16, so 16-bit integers stand for it."""
    stored = pointer.type.pointee
    vector = builder.bitcast(pointer, ir.VectorType(stored, LANES).as_pointer())
    raw = builder.load(vector, align=1)
    if stored == ir.IntType(8):
        return builder.sitofp(raw, _FLOATS)
    if stored == ir.IntType(16):
        return builder.bitcast(builder.shl(builder.zext(raw, _INTS), _INTS([16] * LANES)), _FLOATS)
    return raw


def _load_nibbles(builder: Any, pointer: Any, scales: Any, panel: int) -> Any:
    """A byte holds a level of each of a tile's panels, the first's in its low half."""
    vector = builder.bitcast(pointer, ir.VectorType(ir.IntType(8), LANES).as_pointer())
    raw = builder.sext(builder.load(vector, align=1), _INTS)
    # One operation isolates a half with its sign. The scales allow for where it then stands.
    half = (
        builder.and_(raw, _INTS([-16] * LANES)) if panel else builder.shl(raw, _INTS([28] * LANES))
    )
    factors = _load_weights(builder, builder.gep(scales, [_INT32(panel * LANES)]))
    return builder.fmul(builder.sitofp(half, _FLOATS), factors)


def _prefetch(builder: Any, pointer: Any) -> None:
    address = builder.bitcast(pointer, cgutils.voidptr_t)
    signature = ir.FunctionType(ir.VoidType(), [address.type, _INT32, _INT32, _INT32])
    prefetch = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    builder.call(prefetch, [address, _INT32(0), _INT32(2), _INT32(1)])  # read, into L2, as data


def _emit_product(
    builder: Any,
    x_rows: Sequence[Any],
    load: Callable[[Any], list[Any]],
    outputs: Sequence[Sequence[Any]],
    depth: Any,
) -> None:
    """Emit `outputs[r][p] = sum over k of x_rows[r][k] * load(k)[p]`."""
    signature = ir.FunctionType(_FLOATS, [_FLOATS] * 3)
    fma = cgutils.get_or_insert_function(builder.module, signature, f"llvm.fmuladd.v{LANES}f32")
    sums = [[cgutils.alloca_once_value(builder, _FLOATS(None)) for _ in row] for row in outputs]
    with cgutils.for_range(builder, depth) as loop:
        weights = load(loop.index)
        for x_row, row_sums in zip(x_rows, sums, strict=True):
            value = builder.load(builder.gep(x_row, [loop.index]))
            first_lane = builder.insert_element(_FLOATS(None), value, _INT32(0))
            spread = builder.shuffle_vector(first_lane, first_lane, _INTS(None))
            for weight, total in zip(weights, row_sums, strict=True):
                builder.store(builder.call(fma, [spread, weight, builder.load(total)]), total)
    for row_outputs, row_sums in zip(outputs, sums, strict=True):
        for output, total in zip(row_outputs, row_sums, strict=True):
            vector = builder.bitcast(output, _FLOATS.as_pointer())
            builder.store(builder.load(total), vector, align=4)


def _emit_tile(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
    """Emit one loop for each number of rows, and a branch to the right one."""

    def operand(index: int) -> list[Any]:
        array, offset, *strides = cgutils.unpack_tuple(builder, arguments[index])
        data = context.make_array(signature.args[index][0])(context, builder, array).data
        return [builder.gep(data, [offset]), *strides]

    def move(pointer: Any, stride: Any, times: int) -> Any:
        return builder.gep(pointer, [builder.mul(stride, stride.type(times))])

    (x, x_stride), (w, step, panel_stride), (out, out_stride) = map(operand, range(3))
    rows, depth = arguments[3:5]
    packed = not isinstance(signature.args[5], types.NoneType)
    scales, shift = operand(5) if packed else (None, None)
    ahead = panel_stride if packed else builder.add(panel_stride, panel_stride)  # the next tile

    def load(group: tuple[int, ...], k: Any) -> list[Any]:
        first = builder.gep(w, [builder.mul(k, step)])
        sources = [first] if packed else [move(first, panel_stride, p) for p in group]
        for source in sources:
            _prefetch(builder, builder.gep(source, [ahead]))
        if packed:
            factors = move(scales, builder.lshr(k, shift), COLUMNS)
            return [_load_nibbles(builder, first, factors, p) for p in group]
        return [_load_weights(builder, source) for source in sources]

    roomy = "+avx512f" in context.codegen().magic_tuple()[2]
    for count in range(1, ROWS + 1):
        with builder.if_then(builder.icmp_signed("==", rows, rows.type(count))):
            x_rows = [move(x, x_stride, r) for r in range(count)]
            out_rows = [move(out, out_stride, r) for r in range(count)]
            # Both panels at once hide the latency of the additions, where the registers allow.
            for group in [(0, 1)] if roomy or count <= 2 else [(0,), (1,)]:
                outputs = [[move(row, rows.type(LANES), p) for p in group] for row in out_rows]
                _emit_product(builder, x_rows, partial(load, group), outputs, depth)


@intrinsic
def _tile(typing_context: Any, x: Any, w: Any, out: Any, rows: Any, depth: Any, scales: Any) -> Any:
    return types.void(x, w, out, types.int64, types.int64, scales), _emit_tile


@njit(cache=True, nogil=True)
def multiply(x: Any, w: Any, out: Any, rows: int, depth: int, scales: Any) -> None:
    """Write `[rows, depth] @ [depth, 32]`. Nothing is bounds-checked.

    Offsets and strides count elements of contiguous arrays:
    `x` and `out` are `(array, offset, row stride)`, and
    `w` is `(array, offset, stride along depth, stride from its first panel to its second)`.
    `scales` is None but for 4-bit weights. It is then `(array, offset, log2 of a group's size)`,
    with 32 for each group, and the last of `w` is the stride to the next tile.
    """
    tiles = -(-rows // ROWS)
    row = 0
    for left in range(tiles, 0, -1):
        count = (rows - row) // left  # even tiles: 4 + 4 rows are faster than 6 + 2
        x_tile, out_tile = (x[0], x[1] + row * x[2], x[2]), (out[0], out[1] + row * out[2], out[2])
        _tile(x_tile, w, out_tile, count, depth, scales)
        row += count
