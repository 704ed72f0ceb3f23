"""Linear layers that multiply straight from their stored weights."""

import copy
from collections.abc import Sequence
from itertools import accumulate
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from paceline.quant import Int8Linear
from paceline.specdecode.kernels import ops
from paceline.specdecode.kernels.cpu_matmul import to_panels

Module = TypeVar("Module", bound=nn.Module)

# Layers that read the same input, in the order of their calls. Each group becomes one product.
FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


class KernelLinear(nn.Module):
    """One product for one or more layers of the same kind, with their outputs side by side."""

    def __init__(
        self, layers: Sequence[nn.Linear | Int8Linear], device: torch.device, dtype: torch.dtype
    ) -> None:
        super().__init__()

        def join(name: str) -> Tensor:
            parts = [getattr(layer, name).detach() for layer in layers]
            return (torch.cat(parts) if len(parts) > 1 else parts[0]).to(device)

        weight, quantized = join("weight"), isinstance(layers[0], Int8Linear)
        self.width = len(weight)
        self.scale = nn.Buffer(join("scale").float().flatten()) if quantized else None
        self.bias = None if layers[0].bias is None else nn.Buffer(join("bias").to(dtype))
        if device.type == "cpu":
            self.weight = nn.Buffer(to_panels(weight))
        else:
            self.weight = nn.Buffer(weight.contiguous() if quantized else weight.to(dtype))

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        if self.weight.is_cpu:
            out = ops.panel_matmul(rows, self.weight)[:, : self.width]
            out = out if self.scale is None else out * self.scale
        elif self.scale is None:
            out = F.linear(rows, self.weight)
        else:
            out = ops.int8_matmul(rows, self.weight, self.scale)
        return (out if self.bias is None else out + self.bias).unflatten(0, x.shape[:-1])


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


def with_kernels(
    model: Module, device: torch.device, dtype: torch.dtype, fused: Sequence[Sequence[str]] = FUSED
) -> Module:
    """A copy of `model` on `device` that computes in `dtype`. The original is left as it is."""
    tensors = [*model.parameters(), *model.buffers()]
    model = copy.deepcopy(model, memo={id(tensor): tensor for tensor in tensors})
    for parent in list(model.modules()):
        linear = {n: m for n, m in parent.named_children() if isinstance(m, nn.Linear | Int8Linear)}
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
            setattr(module, name, nn.Parameter(parameter.to(device, wanted), requires_grad=False))
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, buffer.to(device))
    return model.eval()
