"""Compiling the parts of a training step, on a GPU.

On a CPU the matrix products leave too little to gain.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, TypeVar

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])
# Past torch's own limit of 8 variants, FlexAttention would go on as dense attention.
_OPTIONS: dict[str, Any] = {"dynamic": True, "recompile_limit": 64}


def compiled_on_gpu(function: Function, wanted: Callable[[], bool] = lambda: True) -> Function:
    """Compile `function` for any number of rows, where its first tensor is on a GPU."""
    compiled = cache(lambda: torch.compile(function, **_OPTIONS))

    @wraps(function)
    def call(*arguments: Any) -> Any:
        first = next(x for x in arguments if isinstance(x, Tensor))
        return (compiled() if on_gpu(first) and wanted() else function)(*arguments)

    return call  # type: ignore[return-value]


def compiled_for_training(function: Function) -> Function:
    """The same, while gradients are on. An engine compiles the same modules in its own way."""
    return compiled_on_gpu(function, torch.is_grad_enabled)


def on_gpu(x: Tensor) -> bool:
    return x.is_cuda
