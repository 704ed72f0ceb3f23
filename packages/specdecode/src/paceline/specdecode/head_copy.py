"""A smaller copy of a target's head, for a draft to guess with."""

from dataclasses import replace
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from paceline.quant import FORMATS, StoredLinear
from paceline.quant.grids import E2M1, FP8, FP8_MAX, NVFP4_BLOCK, block_scales
from paceline.quant.packing import pack_e2m1

HeadFormat = Literal["int8", "fp8", "nvfp4"]
_LEAST_SCALE = 1 / (FP8_MAX * 512)
_ROWS = 4096  # that are widened to float32 at once


class QuantizedHead(StoredLinear):
    """Only its weights are rounded."""

    def __init__(self, head: Any, quantization: HeadFormat) -> None:
        # `w8a8` is the format that stores plain int8.
        format = FORMATS["w8a8" if quantization == "int8" else quantization]
        weight = head.weight.detach()
        unit = None
        if format.span and format.bits == 4:
            largest = torch.linalg.vector_norm(weight, torch.inf).float().reshape(1)
            unit = (largest / format.span).clamp(min=1e-30)
        parts = [_rounded(rows.float(), format.weights, unit) for rows in weight.split(_ROWS)]
        levels, scales = map(torch.cat, zip(*parts, strict=True))
        fields = {"weight": levels, "weight_scale": scales}
        if unit is not None:
            fields |= dict.fromkeys(["weight_global_scale", "input_global_scale"], 1 / unit)
        super().__init__(replace(format, activations=None), fields, None)
        self._anew = lambda: QuantizedHead(head, quantization)  # `head` is no part of this module.

    def refresh(self) -> None:
        """Round the head's present weights into the same tensors."""
        self.load_state_dict(self._anew().state_dict())


def _rounded(rows: Tensor, grid: Any, unit: Tensor | None) -> tuple[Tensor, Tensor]:
    if unit is None:
        scales = (rows.abs().amax(1, keepdim=True) / grid.top).clamp(min=_LEAST_SCALE)
        return grid.snap(rows / scales).to(grid.dtype), scales
    blocks = rows.unflatten(1, (-1, NVFP4_BLOCK))
    scales = block_scales(blocks, unit)
    return pack_e2m1(E2M1.snap(blocks / (scales * unit)).flatten(1)), scales[..., 0].to(FP8)


def quantized_lm_head_copy(head: nn.Module, quantization: HeadFormat) -> QuantizedHead:
    """INT8 and FP8 have a scale for each row, and NVFP4 one for each 16 weights."""
    if quantization not in get_args(HeadFormat):
        raise ValueError(
            f"A head is copied in one of {get_args(HeadFormat)}, not {quantization!r}."
        )
    weight = getattr(head, "weight", None)
    if not (isinstance(weight, Tensor) and weight.is_floating_point() and weight.itemsize > 1):
        raise ValueError("Only an unquantized head can be copied.")
    if getattr(head, "bias", None) is not None:
        raise ValueError("Only a head with no bias can be copied.")
    if quantization == "nvfp4" and weight.shape[1] % NVFP4_BLOCK:
        raise ValueError(f"NVFP4's blocks of 16 do not divide the head's {weight.shape[1]} inputs.")
    return QuantizedHead(head, quantization)
