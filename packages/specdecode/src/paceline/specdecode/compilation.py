"""Compiling a module once, for every size of its inputs and for every module like it."""

import os
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import suppress
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from paceline.specdecode.kernels import ops
from paceline.specdecode.replay import NotNative, Recording, with_native_calls

_OPTIONS = {"size_asserts": False, "alignment_asserts": False, "compile_threads": 1}
_RECORDINGS, _SCRATCH_BYTES = 24, 2**23  # that a function keeps, and the most for each
Example = tuple[Tensor, Collection[int]]  # an input, and its dimensions that may vary


class _Built(NamedTuple):
    function: Callable[..., Sequence[Tensor]]
    source: str


class Compilable:
    """Calls a module that maps tensors to a tuple of one tensor, as a function of its weights."""

    def __init__(self, module: nn.Module) -> None:
        named = dict(module.named_parameters()) | dict(module.named_buffers())
        self.module, self.names = module, list(named)
        self.weights = [tensor.detach() for tensor in named.values()]
        self.addresses = [0, *(weight.data_ptr() for weight in self.weights)]
        self.compiled: Compiled | None = None

    @property
    def layout(self) -> Hashable:
        return tuple((weight.shape, weight.dtype) for weight in self.weights)

    def recording(self, inputs: Sequence[Tensor]) -> Recording | None:
        return self.compiled.recording(self.weights, inputs) if self.compiled else None

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        if self.compiled is None:
            return self.module(*inputs)
        if (recording := self.recording(inputs)) is None:
            return self.compiled.built.function(*self.weights, *inputs)
        result = torch.empty(recording.shape, dtype=recording.dtype)
        recording(np.array([self.addresses + [x.data_ptr() for x in (*inputs, result)]]))
        return (result,)


class Compiled:
    """Takes the weights first, so that any module of the same layout can use it.

    `torch.compile` would check its guards on each call, and compile again for a size of 1. This
    checks nothing, so inputs must be contiguous and otherwise like their examples. Varying sizes
    that are equal in the examples must stay equal. The result is kept in Inductor's cache.
    """

    @torch.no_grad()
    def __init__(self, model: Compilable, examples: Sequence[Example]) -> None:
        # These imports take seconds, which an uncompiled engine is spared.
        from torch._subclasses import FakeTensorMode
        from torch.fx.experimental import symbolic_shapes as shapes
        from torch.fx.experimental.proxy_tensor import make_fx

        mode, kinds = FakeTensorMode(shape_env=shapes.ShapeEnv()), shapes.DimDynamic

        def symbolic(tensor: Tensor, varying: Collection[int]) -> Tensor:
            sizes = [kinds.DUCK if dim in varying else kinds.STATIC for dim in range(tensor.ndim)]
            context: Any = shapes.StatelessSymbolicContext(dynamic_sizes=sizes)
            return mode.from_tensor(tensor.new_empty(tensor.shape), symbolic_context=context)

        def function(*tensors: Tensor) -> Any:
            weights = dict(zip(model.names, tensors, strict=False))
            return torch.func.functional_call(model.module, weights, tensors[len(weights) :])

        inputs: Any = [symbolic(weight, ()) for weight in model.weights]
        inputs += [symbolic(*example) for example in examples]
        self._traced = make_fx(function, tracing_mode="symbolic")(*inputs), inputs, mode
        self._recordings: dict[Hashable, Recording] = {}
        on_cpu = examples[0][0].is_cpu
        self._native = with_native_calls(self._stored_source()) if on_cpu else None
        if not on_cpu:
            _ = self.built  # now, and not in the first pass

    @cached_property
    def built(self) -> _Built:
        from torch._inductor import standalone_compile
        from torch._inductor.graph import GraphLowering

        (graph, inputs, mode), sources = self._traced, list[str]()
        hook, GraphLowering.save_output_code = GraphLowering.save_output_code, sources.append
        try:
            context = torch._guards.tracing(torch._guards.TracingContext(mode))
            with context, torch.inference_mode(False), torch.no_grad():
                options = {"config_patches": _OPTIONS}
                function = standalone_compile(
                    graph, inputs, dynamic_shapes="from_tracing_context", options=options
                )
        finally:
            GraphLowering.save_output_code = hook
        return _Built(function, sources[-1])

    def _stored_source(self) -> str:
        """Inductor takes seconds to find a graph in its own cache, most of them in imports."""
        from torch._inductor.codecache import cache_dir, write_atomic

        module = self._traced[0]
        if module.graph.find_nodes(op="get_attr"):  # The graph's text lacks a constant's value.
            return self.built.source
        facts = (
            module.print_readable(print_output=False, include_stride=True),
            Path(ops.__file__).read_bytes(),
            _OPTIONS,
            torch.__version__,
            torch.backends.cpu.get_cpu_capability(),
            torch.get_num_threads(),
            os.cpu_count(),
        )
        key = sha256(repr(facts).encode()).hexdigest()
        if not (file := Path(cache_dir(), "paceline", key)).exists():
            write_atomic(str(file), self.built.source, make_dirs=True, encode_utf_8=True)
        return file.read_text("utf-8")

    def recording(self, weights: Sequence[Tensor], inputs: Sequence[Tensor]) -> Recording | None:
        """None where the function is not all machine code for a CPU."""
        key = tuple(x.shape for x in inputs)
        found = self._recordings.pop(key, None)
        if found is None and self._native:
            with suppress(NotNative):
                found = Recording(self._native, [*weights, *inputs])
        if found is None:
            self._native = None
            return None
        if found.scratch_bytes < _SCRATCH_BYTES:  # A larger one takes far longer than recording.
            self._recordings[key] = found  # The latest to be used comes last.
        if len(self._recordings) > _RECORDINGS:
            del self._recordings[next(iter(self._recordings))]
        return found


class Compiler:
    """What an engine has compiled, which its later weights use too."""

    def __init__(self) -> None:
        self._done: dict[Hashable, Compiled] = {}

    def compile(self, model: Compilable, kind: str, *examples: Example) -> None:
        if (key := (kind, model.layout)) not in self._done:
            self._done[key] = Compiled(model, examples)
        model.compiled = self._done[key]
