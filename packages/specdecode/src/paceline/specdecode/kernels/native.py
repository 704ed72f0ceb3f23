"""Calling machine code on tensors' memory: at once, or later from a list.

Every argument is one 64-bit integer: a size, or a contiguous tensor's address.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from inspect import signature
from typing import Any

from llvmlite import ir
from numba import cfunc, int64, njit, types, void
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from paceline.specdecode.kernels.threads import match_torch_threads

MOST_ARGUMENTS = 20
Call = tuple[int, tuple[Tensor | int, ...]]  # a function's address, and its arguments
_noted: ContextVar[list[Call] | None] = ContextVar("noted", default=None)


def kernel(function: Callable[..., None]) -> Any:
    """Compile a function of integers, or load it from Numba's cache."""
    match_torch_threads()  # Cached code expects the thread pool to exist.
    return cfunc(void(*[int64] * len(signature(function).parameters)), cache=True)(function)


def call(address: int, *arguments: Tensor | int) -> None:
    if (calls := _noted.get()) is not None:
        calls.append((address, arguments))
    else:
        numbers = [x if isinstance(x, int) else x.data_ptr() for x in arguments]
        _function(address, len(numbers))(*numbers)


@cache
def _function(address: int, arguments: int) -> Callable[..., None]:
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * arguments)(address)


@contextmanager
def noting() -> Iterator[list[Call]]:
    """Calls are listed, and not made."""
    calls: list[Call] = []
    token = _noted.set(calls)
    try:
        yield calls
    finally:
        _noted.reset(token)


@intrinsic
def pointer(typing_context: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], cgutils.voidptr_t)

    return types.voidptr(int64), emit


@intrinsic
def _call_row(typing_context: Any, row: Any) -> Any:
    """The caller clears the stack on x86-64 and ARM, so spare arguments do no harm."""

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        data, word = context.make_array(row)(context, builder, arguments[0]).data, ir.IntType(64)
        address, *values = (
            builder.load(builder.gep(data, [word(i)])) for i in range(1 + MOST_ARGUMENTS)
        )
        kind = ir.FunctionType(ir.VoidType(), [word] * MOST_ARGUMENTS)
        builder.call(builder.inttoptr(address, kind.as_pointer()), values)

    return void(row), emit


@njit(cache=True, nogil=True)
def call_all(offsets: Any, bases: Any, addresses: Any, row: Any) -> None:
    """For each row of `addresses`, make every call: `offsets[call] + addresses[bases[call]]`."""
    for run in range(len(addresses)):
        for number in range(len(offsets)):
            for i in range(len(row)):
                row[i] = offsets[number, i] + addresses[run, bases[number, i]]
            _call_row(row)
