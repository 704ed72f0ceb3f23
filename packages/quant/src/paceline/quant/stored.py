"""Layers as a checkpoint holds them. Each forward pass is the plain, slow definition."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from paceline.quant.formats import Format
from paceline.quant.grids import E2M1, E4M3, INT4, rounded
from paceline.quant.packing import unpack_e2m1, unpack_int4, unpack_int8


class StoredLinear(nn.Module):
    """`weight` is int8, float8, or two 4-bit levels to a byte. `scale` is `[out, groups]`."""

    def __init__(self, format: Format, fields: Mapping[str, Tensor], bias: Tensor | None) -> None:
        super().__init__()
        weight = fields["weight" if "weight" in fields else "weight_packed"]
        scale = fields["weight_scale"]
        unit, input_unit = None, fields.get("input_scale")
        if format.name == "int8":
            weight = unpack_int8(weight, columns=int(fields["weight_shape"][1]))
        elif format.bits == 4:
            weight = weight.view(torch.uint8)
        if format.weights is E2M1:
            unit, input_unit = (1 / fields[f"{of}_global_scale"] for of in ("weight", "input"))
        self.format = format
        self.weight = nn.Buffer(weight)
        self.scale = nn.Buffer(scale.expand(len(weight), 1) if scale.ndim < 2 else scale)
        self.unit = None if unit is None else nn.Buffer(unit)  # of NVFP4's scales
        self.input_unit = None if input_unit is None else nn.Buffer(input_unit)
        self.bias = None if bias is None else nn.Buffer(bias)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.weight), self.weight.shape[1] * 8 // self.format.bits

    def levels(self) -> Tensor:
        if self.format.bits == 8:
            return self.weight
        return (unpack_int4 if self.format.weights is INT4 else unpack_e2m1)(self.weight)

    def dequantized(self) -> Tensor:
        """In float32."""
        scale = self.scale.float() if self.unit is None else self.scale.float() * self.unit
        groups = self.levels().float().unflatten(1, (scale.shape[1], -1))
        return groups.mul_(scale[..., None]).flatten(1)

    def forward(self, x: Tensor) -> Tensor:
        if self.format.activations:
            x = rounded(x, self.format.activations, self.input_unit)
        bias = None if self.bias is None else self.bias.to(x.dtype)
        return F.linear(x, self.dequantized().to(x.dtype), bias)


class _Expert(nn.Module):
    def __init__(self, activation: nn.Module) -> None:
        super().__init__()
        self.act_fn = activation
        self.gate_proj, self.up_proj, self.down_proj = (nn.Linear(1, 1, False) for _ in range(3))

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


class SeparateExperts(nn.ModuleList):
    """Takes the place of transformers' fused experts, with layers for a loader to replace."""

    def __init__(self, fused: Any) -> None:
        super().__init__(_Expert(fused.act_fn) for _ in range(fused.num_experts))

    def forward(self, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        """`chosen` and `shares` are `[tokens, experts for each]`."""
        order = chosen.flatten().argsort(stable=True)
        parts = hidden[order // chosen.shape[1]].split(chosen.flatten().bincount().tolist())
        results = torch.cat([self[number](x) for number, x in enumerate(parts) if len(x)])
        results = results[order.argsort()].unflatten(0, chosen.shape)
        return (results * shares[..., None]).sum(1).to(hidden.dtype)


def as_cached(attention: nn.Module, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Keys and values as an FP8 cache returns them, if this loaded attention layer has one."""
    if not hasattr(attention, "k_scale"):
        return k, v
    scales: Any = attention.k_scale, attention.v_scale
    return rounded(k, E4M3, scales[0]), rounded(v, E4M3, scales[1])
