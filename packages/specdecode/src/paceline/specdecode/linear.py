"""Putting a model's linear layers on the engine's kernels."""

import copy
from collections.abc import Sequence
from itertools import accumulate
from typing import TypeVar

import torch
from torch import Tensor, nn

from paceline.quant import FUSED, StoredLinear
from paceline.specdecode.product import KernelLinear

Module = TypeVar("Module", bound=nn.Module)


class _FusedPart(nn.Module):
    """One layer of a fused group. The first computes the product, and the last lets it go."""

    def __init__(self, product: KernelLinear, start: int, stop: int, held: list[Tensor]) -> None:
        super().__init__()
        self.product = product if start == 0 else None
        self.start, self.stop, self.held = start, stop, held
        self.last = stop == product.width

    def forward(self, x: Tensor) -> Tensor:
        if self.product is not None:
            self.held[:] = [self.product(x)]
        return (self.held.pop() if self.last else self.held[0])[..., self.start : self.stop]


def light_copy(model: Module) -> Module:
    """New modules around the same tensors."""
    tensors = [*model.parameters(), *model.buffers()]
    return copy.deepcopy(model, memo={id(tensor): tensor for tensor in tensors})


def with_kernels(
    model: Module,
    device: torch.device,
    dtype: torch.dtype,
    fused: Sequence[Sequence[str]] = FUSED,
    shared: Tensor | None = None,
) -> Module:
    """A copy of `model` on `device` that computes in `dtype`. It holds no weight of the
    original but `shared`, so a trainer may go on changing that.

    Each of the `fused` groups reads one input, is called in that order, and becomes one product.
    """
    model = light_copy(model)
    for parent in list(model.modules()):
        linear = {
            n: m for n, m in parent.named_children() if isinstance(m, nn.Linear | StoredLinear)
        }
        for names in fused:
            if all(name in linear for name in names):
                layers = [linear.pop(name) for name in names]
                product = KernelLinear(layers, device, dtype)
                held: list[Tensor] = []
                edges = [0, *accumulate(len(layer.weight) for layer in layers)]
                for name, start, stop in zip(names, edges, edges[1:], strict=False):
                    setattr(parent, name, _FusedPart(product, start, stop, held))
        for name, layer in linear.items():
            setattr(parent, name, KernelLinear([layer], device, dtype))
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            # An embedding is only looked up in, so it keeps its stored width.
            wanted = parameter.dtype if isinstance(module, nn.Embedding) else dtype
            own = parameter.to(device, wanted, copy=parameter is not shared)
            setattr(module, name, nn.Parameter(own, requires_grad=False))
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, buffer.to(device))
    return model.eval()
