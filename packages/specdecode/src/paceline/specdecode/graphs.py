"""Replaying a pass as a CUDA graph. Python launches kernels more slowly than a GPU runs them."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Any]
    result: Tensor


class Graphs:
    """The graphs of one cache, whose addresses they hold. They share their scratch memory."""

    def __init__(self, enabled: bool) -> None:
        self._pool = torch.cuda.graph_pool_handle() if enabled else None
        self._seen: dict[Hashable, _Captured | None] = {}
        self.misses = 0  # calls that were slower than the same call will be later

    def __call__(self, function: Callable[..., Tensor], *inputs: Tensor | int) -> Tensor:
        """`function(*inputs)`. It is captured the second time that it gets these shapes."""
        if self._pool is None:
            return function(*inputs)
        key = function.__name__, *(x.shape if isinstance(x, Tensor) else x for x in inputs)
        if key not in self._seen:  # This also compiles its kernels.
            self._seen[key], self.misses = None, self.misses + 1
            return function(*inputs)
        if (captured := self._seen[key]) is None:
            graph = torch.cuda.CUDAGraph()
            own = [x.clone() if isinstance(x, Tensor) else x for x in inputs]
            with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
                captured = _Captured(graph, own, function(*own))
            self._seen[key], self.misses = captured, self.misses + 1
        for held, new in zip(captured.inputs, inputs, strict=True):
            if isinstance(new, Tensor):
                held.copy_(new)
        captured.graph.replay()
        return captured.result.clone()
