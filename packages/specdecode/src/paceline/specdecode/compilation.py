"""Compiling a function once, for every size of its inputs."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._inductor import standalone_compile
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

_OPTIONS = {"size_asserts": False, "alignment_asserts": False, "compile_threads": 1}


def compile_for_all_sizes(
    function: Callable[..., Any], examples: Sequence[Tensor], free: Sequence[Collection[int]]
) -> Callable[..., Any]:
    """Compile `function` with Inductor, leaving dimensions `free[i]` of argument i open.

    `torch.compile` would check its guards on each call, and compile again for a size of 1. This
    checks nothing: callers pass contiguous tensors that differ from `examples` in the free
    dimensions alone. Free sizes that are equal in the examples must stay equal. Inductor keeps the
    result on disk, and reuses it in later runs.
    """
    mode = FakeTensorMode(shape_env=ShapeEnv())

    def symbolic(tensor: Tensor, dims: Collection[int]) -> Tensor:
        sizes = [DimDynamic.DUCK if d in dims else DimDynamic.STATIC for d in range(tensor.ndim)]
        context: Any = StatelessSymbolicContext(dynamic_sizes=sizes)
        return mode.from_tensor(tensor.clone(), symbolic_context=context)

    inputs: Any = [symbolic(tensor, dims) for tensor, dims in zip(examples, free, strict=True)]
    graph = make_fx(function, tracing_mode="symbolic")(*inputs)
    with torch._guards.tracing(torch._guards.TracingContext(mode)):
        return standalone_compile(
            graph,
            inputs,
            dynamic_shapes="from_tracing_context",
            options={"config_patches": _OPTIONS},
        )
