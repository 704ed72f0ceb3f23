"""Replaying a pass as a CUDA graph. Python launches kernels more slowly than a GPU runs them."""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

_PLAIN_CALLS = 3  # They compile the kernels, and lose about as much time as a capture takes.


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Any]
    result: Tensor


class Graphs:
    """The graphs of one cache, whose addresses they hold. They share their scratch memory."""

    def __init__(self, device: torch.device | None) -> None:
        """With no `device`, every call is a plain one."""
        self._pool = torch.cuda.graph_pool_handle() if device else None
        self._stream = (
            torch.cuda.Stream(device) if device else None
        )  # cuBLAS keeps memory for each.
        self._calls, self._captured = Counter[Hashable](), dict[Hashable, _Captured]()
        self.misses = 0  # calls that were slower than the same call will be later

    def __call__(self, function: Callable[..., Tensor], *inputs: Tensor | int) -> Tensor:
        """`function(*inputs)`, which is captured once these shapes have come up a few times."""
        if self._pool is None:
            return function(*inputs)
        key = function.__name__, *(x.shape if isinstance(x, Tensor) else x for x in inputs)
        if key not in self._captured:
            self.misses += 1
            self._calls[key] += 1
            if self._calls[key] <= _PLAIN_CALLS:
                return function(*inputs)
            graph = torch.cuda.CUDAGraph()
            own = [x.clone() if isinstance(x, Tensor) else x for x in inputs]
            with torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
                self._captured[key] = _Captured(graph, own, function(*own))
        captured = self._captured[key]
        for held, new in zip(captured.inputs, inputs, strict=True):
            if isinstance(new, Tensor):
                held.copy_(new)
        captured.graph.replay()
        return captured.result.clone()
