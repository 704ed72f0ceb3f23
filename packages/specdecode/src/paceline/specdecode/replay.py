"""A compiled function as a list of machine-code calls: for a CPU, what a CUDA graph is for a GPU.

A pass makes some 350 calls. Through Python and torch's dispatcher, they cost more than reading a
small model's weights does.
"""

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from paceline.specdecode.kernels import native, ops


class NotNative(Exception):
    """The function needs torch for some of its work."""


class _OnlyNative(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in ops.NATIVE:
            with self:
                return ops.NATIVE[op](*args)
        if op is torch.ops.aten.new_empty.default:
            return op(*args, **kwargs or {})
        if op.is_view:  # `contiguous` and `reshape` count as views, and may copy.
            view = op(*args, **kwargs or {})
            if view.untyped_storage().data_ptr() == args[0].untyped_storage().data_ptr():
                return view
        raise NotNative(op)


def with_native_calls(source: str) -> Callable[[list[Tensor]], Sequence[Tensor]]:
    """The function in Inductor's `source`, calling its C++ kernels through `native.call`."""
    names: dict[str, Any] = {"__name__": "compiled"}
    exec(source, names)
    for name, binding in list(names.items()):
        if name.startswith("cpp_fused"):
            kernel = ctypes.CDLL(binding.__self__.__file__).kernel
            names[name] = partial(native.call, ctypes.cast(kernel, ctypes.c_void_p).value or 0)
    function: Callable[[list[Tensor]], Sequence[Tensor]] = names["call"]
    return function


class Recording:
    """The calls of a function with one result, to be made on any tensors of the same shapes."""

    def __init__(
        self, function: Callable[[list[Tensor]], Sequence[Tensor]], inputs: Sequence[Tensor]
    ) -> None:
        with native.noting() as calls, _OnlyNative():
            [result] = function(list(inputs))
        if result.nbytes != result.untyped_storage().nbytes() or not result.is_contiguous():
            raise NotNative("Its result is part of a larger buffer.")
        self.shape, self.dtype = result.shape, result.dtype
        spans = [(0, 0), *((x.data_ptr(), x.nbytes) for x in (*inputs, result))]
        self.offsets, self.bases = np.zeros((2, len(calls), 1 + native.MOST_ARGUMENTS), np.int64)
        self.scratch = []
        for number, (address, arguments) in enumerate(calls):
            if len(arguments) > native.MOST_ARGUMENTS:
                raise NotNative("A kernel has too many arguments.")
            if not all(isinstance(x, int | Tensor) for x in arguments):
                raise NotNative("A kernel reads a constant that is not in the source.")
            for place, x in enumerate((address, *arguments)):
                value, base = x if isinstance(x, int) else x.data_ptr(), 0
                if isinstance(x, Tensor):
                    inside = (i for i, (at, size) in enumerate(spans) if 0 <= value - at < size)
                    if not (base := next(inside, 0)):
                        self.scratch.append(x)
                self.offsets[number, place] = value - spans[base][0]
                self.bases[number, place] = base
        self.scratch_bytes = sum({x.data_ptr(): x.nbytes for x in self.scratch}.values())
        self.row = np.zeros_like(self.offsets[0])

    def __call__(self, addresses: Any) -> None:
        """Run once for each row of `addresses`: 0, then each input's, then the result's."""
        native.call_all(self.offsets, self.bases, addresses, self.row)
