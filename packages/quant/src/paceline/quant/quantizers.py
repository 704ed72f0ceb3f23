"""Putting ModelOpt's quantizers on a model."""

import io
from contextlib import redirect_stdout
from typing import Any

import torch
from torch import nn

from paceline.seqpack import InputError

INT8_MAX = 127


def quantize(model: nn.Module) -> None:
    """Give every linear layer but the head INT8 weights, with one scale an output channel.

    The model changes in place, and keeps its float weights behind ModelOpt's quantizers.
    """
    import modelopt.torch.quantization as mtq  # Takes seconds, which generation must not pay.

    for name, parameter in model.named_parameters():
        if not parameter.isfinite().all():
            raise InputError(
                f"{name} holds NaN or infinity. Use a checkpoint that has not diverged."
            )
    with redirect_stdout(io.StringIO()):  # ModelOpt prints a count of its quantizers.
        mtq.quantize(model, mtq.INT8_WEIGHT_ONLY_CFG)
    for layer in quantized_layers(model).values():
        # A checkpoint holds scales in the model's dtype, so quantize with one that it can hold.
        quantizer, dtype = layer.weight_quantizer, layer.weight.dtype
        scale = (quantizer.amax.float() / INT8_MAX).clamp(min=2**-24).to(dtype)
        quantizer.reset_amax()
        quantizer.amax = scale.to(torch.float32) * INT8_MAX


def quantized_layers(model: nn.Module) -> dict[str, Any]:
    """The layers whose weights pass through an enabled quantizer, by name."""
    return {
        name: layer
        for name, layer in model.named_modules()
        if getattr(getattr(layer, "weight_quantizer", None), "is_enabled", False)
    }
