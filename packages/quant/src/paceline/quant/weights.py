"""What a weight quantizer computes, with the scales and deltas that train inside it.

ModelOpt's quantizers call this as a backend. Beside their range, they may hold:

- `_codes` and `_scales`, from `fit`, which stand in for the weight and for scales taken from it;
- `_gain`, the logarithm of a trained factor on each scale;
- `_left` and `_right`, whose product is added before rounding.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from paceline.quant.formats import FORMATS, Format
from paceline.quant.grids import E2M1, SMALLEST_SCALE, block_scales


@dataclass(frozen=True)
class Rounding:
    """A quantizer's settings. Weights are `[out, groups, size]`, and scales `[out, groups, 1]`."""

    format: Format
    group: int  # 0 where a row has one scale
    dtype: torch.dtype  # of the checkpoint's floats

    @classmethod
    def of(cls, quantizer: Any) -> "Rounding":
        given = quantizer.backend_extra_args
        return cls(FORMATS[given["format"]], given["group"], getattr(torch, given["dtype"]))

    def grouped(self, weight: Tensor) -> Tensor:
        return weight.unflatten(-1, (-1, self.group or weight.shape[-1]))

    def storable(self, scales: Tensor) -> Tensor:
        """The nearest integer formats' scales that a checkpoint holds."""
        return scales.abs().clamp(min=SMALLEST_SCALE).to(self.dtype).float().copysign(scales)

    def plain_scales(self, groups: Tensor, unit: Tensor | None) -> Tensor:
        """Those that clip nothing."""
        if unit is None:
            return self.storable(groups.abs().amax(-1, keepdim=True) / self.format.weights.top)
        if self.format.weights is E2M1:
            return block_scales(groups, unit) * unit
        return unit.expand(*groups.shape[:-1], 1)


def unit_of(quantizer: Any) -> Tensor | None:
    """The one float32 scale of a whole tensor, in the formats that have it."""
    if isinstance(quantizer.num_bits, int):
        return None
    span = FORMATS["fp8" if quantizer.is_fp8 else "nvfp4"].span
    unit: Tensor = quantizer.amax.float().reshape(()) / span
    return unit


def _state(quantizer: Any, name: str) -> Any:
    return getattr(quantizer, name, None)


@torch.no_grad()
def levels_and_scales(weight: Tensor, quantizer: Any) -> tuple[Tensor, Tensor]:
    """The quantized weight is their product. Both are float32, and grouped."""
    rounding, codes = Rounding.of(quantizer), _state(quantizer, "_codes")
    grid, scales = rounding.format.weights, _state(quantizer, "_scales")
    delta = None
    if (left := _state(quantizer, "_left")) is not None:  # With `out`, autocast leaves it alone.
        product = left.new_empty(weight.shape)
        delta = rounding.grouped(torch.mm(left, quantizer._right, out=product))
    if codes is not None:
        steps = rounding.grouped(codes).float().div_(grid.fineness)
        steps = steps if delta is None else steps.addcdiv_(delta, scales)
    else:
        groups = rounding.grouped(weight).float()
        groups = groups if delta is None else delta.add_(groups)
        scales = rounding.plain_scales(groups, unit_of(quantizer)) if scales is None else scales
        steps = groups / scales
    if _state(quantizer, "_gain") is not None:
        scales = rounding.storable(scales * quantizer._gain.exp())
    return grid.snap(steps), scales


def quantized(weight: Tensor, quantizer: Any, dtype: torch.dtype) -> Tensor:
    levels, scales = levels_and_scales(weight, quantizer)
    return levels.mul_(scales).flatten(-2).to(dtype).data  # a tensor of its own, not a view


class _StraightThrough(torch.autograd.Function):
    """Rounding passes gradients on unchanged. Nothing of the weight's size is saved."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, quantizer: Any, dtype: torch.dtype, *_: Any) -> Tensor:
        ctx.inputs = weight.detach(), quantizer
        return quantized(weight, quantizer, dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (weight, quantizer), upstream = ctx.inputs, upstream.float()
        by_gain = by_left = by_right = None
        if ctx.needs_input_grad[3]:
            product = quantized(weight, quantizer, torch.float32).mul_(upstream)
            by_gain = Rounding.of(quantizer).grouped(product).sum(-1, keepdim=True)
        if ctx.needs_input_grad[4]:
            by_left, by_right = upstream @ quantizer._right.T, quantizer._left.T @ upstream
        return upstream if ctx.needs_input_grad[0] else None, None, None, by_gain, by_left, by_right


def fake_weight(weight: Tensor, quantizer: Any) -> Tensor:
    device = weight.device.type
    mixed = not weight.is_meta and torch.is_autocast_enabled(device)
    dtype = torch.get_autocast_dtype(device) if mixed else weight.dtype
    trained = (_state(quantizer, name) for name in ("_gain", "_left", "_right"))
    result = _StraightThrough.apply(weight, quantizer, dtype, *trained)
    # `recomputing_pointwise` keeps this in its place, so a step holds no quantized copy.
    result.redo = lambda: quantized(weight, quantizer, dtype)
    return result
