"""A matrix product straight from stored weights, on the best kernel that the device has."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from paceline.quant import Format, StoredLinear, scaled_levels
from paceline.specdecode.kernels import ops
from paceline.specdecode.kernels.cpu_matmul import to_int4_panels, to_panels


def runs_natively(format: Format, device: torch.device) -> bool:
    """Otherwise the engine emulates it: the same rounding, and then a wider product."""
    if format.activations is None:
        return True
    if device.type != "cuda" or format.name == "nvfp4":
        return False
    return format.name == "w8a8" or torch.cuda.get_device_capability(device) >= (8, 9)


def _by_row(layer: Any, native: bool) -> tuple[Tensor, Tensor | None]:
    """Weights that a kernel reads, and each row's scale. bfloat16 holds the levels exactly."""
    if not isinstance(layer, StoredLinear):
        return layer.weight.detach(), None
    if layer.unit is not None:
        blocks = layer.levels().unflatten(1, (layer.scale.shape[1], -1))
        weight = blocks.mul_(layer.scale.float()[..., None]).flatten(1).bfloat16()
        return weight, layer.unit.expand(len(weight), 1)
    widen = layer.weight.is_floating_point() and not native
    return layer.weight.bfloat16() if widen else layer.weight, layer.scale


class KernelLinear(nn.Module):
    """One product for one or more layers of the same kind, with their outputs side by side."""

    def __init__(
        self, layers: Sequence[nn.Linear | StoredLinear], device: torch.device, dtype: torch.dtype
    ) -> None:
        super().__init__()

        def join(parts: Sequence[Any]) -> Tensor:
            return torch.cat([*parts]).detach().to(device)  # always a copy

        first: Any = layers[0]
        format: Any = getattr(first, "format", None)
        self.activations = format and format.activations
        # The GPU's 8-bit products take widths that are multiples of 16.
        aligned = not any(size % 16 for layer in layers for size in layer.weight.shape)
        self.native = bool(self.activations) and aligned and runs_natively(format, device)
        weights, scales = zip(*(_by_row(layer, self.native) for layer in layers), strict=True)
        weight, scale = (
            join(weights),
            None if scales[0] is None else join(scales).float().contiguous(),
        )
        self.width, self.packed = len(weight), weight.dtype == torch.uint8
        if device.type == "cpu" and self.packed:
            weight, scale = to_int4_panels(join([layer.levels() for layer in layers]), scale)  # type: ignore[operator, arg-type]
        elif device.type == "cpu":
            weight = to_panels(weight)
        elif weight.itemsize > 1:
            weight = weight.to(dtype)
        self.weight = nn.Buffer(weight.contiguous())
        self.scale = None if scale is None else nn.Buffer(scale if self.packed else scale.flatten())
        unit = getattr(first, "input_unit", None)
        self.input_unit = None if unit is None else nn.Buffer(unit.to(device).float())
        biases = [layer.bias for layer in layers]
        self.bias = None if first.bias is None else nn.Buffer(join(biases).to(dtype))

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2).contiguous()
        if self.activations:
            levels, factor = scaled_levels(rows, self.activations, self.input_unit)
            out = self._eight_bit(levels) if self.native else self._product(levels.to(x.dtype))
            out = (out * factor).to(x.dtype)
        else:
            out = self._product(rows)
        return (out if self.bias is None else out + self.bias).unflatten(0, x.shape[:-1])

    def _product(self, rows: Tensor) -> Tensor:
        if self.weight.is_cpu and self.packed:
            return ops.int4_panel_matmul(rows, self.weight, self.scale)[:, : self.width]
        if self.weight.is_cpu:
            out = ops.panel_matmul(rows, self.weight)[:, : self.width]
        elif self.weight.is_floating_point():
            out = F.linear(rows, self.weight)
        else:
            return ops.integer_matmul(rows, self.weight, self.scale)
        return out if self.scale is None else out * self.scale

    def _eight_bit(self, levels: Tensor) -> Tensor:
        levels = levels.to(self.weight.dtype)
        if self.weight.dtype == torch.int8:  # cuBLAS wants more than 16 rows.
            out = torch._int_mm(F.pad(levels, (0, 0, 0, 16)), self.weight.T)[: levels.shape[0]]
        else:
            one = levels.new_ones((), dtype=torch.float32)
            out = torch._scaled_mm(levels, self.weight.T, one, one, out_dtype=torch.float32)
        return out * self.scale  # type: ignore[operator]
