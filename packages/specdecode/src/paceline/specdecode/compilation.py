"""Compiling a module once, for every size of its inputs and for every module like it."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._inductor import standalone_compile
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

_OPTIONS = {"size_asserts": False, "alignment_asserts": False, "compile_threads": 1}


class Compilable:
    """Calls a module that maps tensors to a tuple of tensors, as a function of its weights."""

    def __init__(self, module: nn.Module) -> None:
        named = dict(module.named_parameters()) | dict(module.named_buffers())
        self.module, self.names = module, list(named)
        self.weights = [tensor.detach() for tensor in named.values()]
        # Takes the weights first, so another module of the same shape can use it.
        self.compiled: Callable[..., Sequence[Tensor]] | None = None

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        return self.compiled(*self.weights, *inputs) if self.compiled else self.module(*inputs)

    @torch.no_grad()
    def compile(self, *examples: tuple[Tensor, Collection[int]]) -> None:
        """Compile with Inductor, from an example of each input and its dimensions that may vary.

        `torch.compile` would check its guards on each call, and compile again for a size of 1.
        This checks nothing, so inputs must be contiguous and otherwise like their examples. Varying
        sizes that are equal in the examples must stay equal. Inductor keeps the result on disk.
        """
        mode = FakeTensorMode(shape_env=ShapeEnv())

        def symbolic(tensor: Tensor, varying: Collection[int]) -> Tensor:
            dims = range(tensor.ndim)
            sizes = [DimDynamic.DUCK if dim in varying else DimDynamic.STATIC for dim in dims]
            context: Any = StatelessSymbolicContext(dynamic_sizes=sizes)
            return mode.from_tensor(tensor.clone(), symbolic_context=context)

        def function(*tensors: Tensor) -> Any:
            weights = dict(zip(self.names, tensors, strict=False))
            return torch.func.functional_call(self.module, weights, tensors[len(weights) :])

        inputs: Any = [symbolic(weight, ()) for weight in self.weights]
        inputs += [symbolic(*example) for example in examples]
        graph = make_fx(function, tracing_mode="symbolic")(*inputs)
        with torch._guards.tracing(torch._guards.TracingContext(mode)):
            self.compiled = standalone_compile(
                graph,
                inputs,
                dynamic_shapes="from_tracing_context",
                options={"config_patches": _OPTIONS},
            )
