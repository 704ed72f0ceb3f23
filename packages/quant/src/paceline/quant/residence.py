"""Running a model that is too large for the device, one decoder layer at a time."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn


class _Visit:
    """Puts modules on the device, and back. They get their own parameters again."""

    def __init__(
        self, modules: Callable[[], Iterable[nn.Module]], device: torch.device, dtype: torch.dtype
    ) -> None:
        self.modules, self.device, self.dtype = modules, device, dtype
        self.stored: list[tuple[nn.Module, str, nn.Parameter]] = []

    def arrive(self, *_: Any) -> None:
        self.stored = [
            (m, *named) for m in self.modules() for named in m.named_parameters(recurse=False)
        ]
        distinct = {parameter for *_, parameter in self.stored}
        moved = {p: nn.Parameter(p.to(self.device, self.dtype), False) for p in distinct}
        for module, name, parameter in self.stored:
            module._parameters[name] = moved[parameter]
        self._move_buffers(self.device)

    def leave(self, *_: Any) -> None:
        for module, name, parameter in self.stored:
            module._parameters[name] = parameter
        self._move_buffers(torch.device("cpu"))

    def _move_buffers(self, device: torch.device) -> None:
        for module in self.modules():
            module._buffers.update(
                {n: x.to(device) for n, x in module.named_buffers(recurse=False)}
            )


@contextmanager
def layer_by_layer(model: Any, device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Leave a frozen model's decoder layers on the host, each but for the time that it runs.

    `quantize` and `fit` then hold one layer on `device`. Export after the context has ended.
    """
    layers = model.get_decoder().layers
    inside = set(layers.modules())
    outside = [module for module in model.modules() if module not in inside]
    with ExitStack() as stack:
        rest = _Visit(lambda: outside, device, dtype)
        stack.callback(rest.leave)
        rest.arrive()
        for layer in layers:
            visit = _Visit(layer.modules, device, dtype)
            stack.enter_context(layer.register_forward_pre_hook(visit.arrive, prepend=True))
            stack.enter_context(layer.register_forward_hook(visit.leave, always_call=True))
            stack.callback(layer.cpu)  # for the ranges that calibration sets between passes
        yield
