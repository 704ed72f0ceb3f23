"""Quantizing a model: its quantizers, their calibration, and the check of their ranges."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from paceline.quant.formats import FORMATS, FormatName, Scheme
from paceline.quant.layers import (
    enabled_quantizers,
    fused_slots,
    is_quantized,
    slots,
    switched_off,
    tensor_quantizers,
)
from paceline.quant.placing import cache_quantizers, convert, modelopt, place
from paceline.quant.smoothing import smooth
from paceline.seqpack import InputError, PackedBatch, final_states

# A float format loses nothing to a wider range, and later text or training may need it.
HEADROOM = 2
_LEAST_RANGE = 2.0**-14


def quantize(
    model: Any,
    scheme: Scheme | FormatName = "int8",
    batches: Iterable[PackedBatch] = (),
    dtype: torch.dtype | None = None,
) -> None:
    """Round the decoder's linear layers and experts to the nearest level, in place.

    `batches` calibrate activations and the KV cache. The float weights stay behind ModelOpt's
    quantizers. `dtype` is that of the checkpoint's floats, by default the model's.
    """
    scheme, batches = Scheme(scheme) if isinstance(scheme, str) else scheme, list(batches)
    if enabled_quantizers(model) or getattr(model, "hf_quantizer", None):
        layer = next(iter(enabled_quantizers(model)), "its config")
        raise InputError(f"The model is already quantized: see {layer}.")
    if scheme.needs_data and not batches:
        raise InputError(f"{scheme} needs batches to calibrate on.")
    for name, parameter in model.named_parameters():
        if not parameter.isfinite().all():
            raise InputError(
                f"{name} holds NaN or infinity. Use a checkpoint that has not diverged."
            )

    def run(model: Any) -> None:
        # The weights' ranges are taken where they are stored, which may not be where they run.
        with switched_off([slot.quantizer for slot in slots(model)]):
            for batch in batches:
                final_states(model, batch)

    if not is_quantized(model):
        convert(model)
    place(model, scheme, dtype or next(model.parameters()).dtype)
    format = FORMATS[scheme.format]
    try:
        if format.smoothing:
            with switched_off(tensor_quantizers(model).values()):
                smooth(model, run, format.smoothing)
        with modelopt() as mtq:
            mtq.calibrate(model, "max", run if format.span or scheme.kv_cache else None)
    except AssertionError as error:
        raise InputError(_not_finite(model, run) or str(error)) from error
    _widen_and_share(model)
    quantizer_stats(model)


def _not_finite(model: nn.Module, run: Any) -> str | None:
    """ModelOpt stops at a value that is not finite, and does not say where."""
    found = []
    for name, quantizer in enabled_quantizers(model).items():
        quantizer.disable()
        quantizer.register_forward_pre_hook(
            lambda _, x, name=name: None if x[0].isfinite().all() else found.append(name)
        )
    with torch.no_grad():
        run(model)
    return f"{found[0]} met NaN or infinity in calibration. Try bfloat16." if found else None


def set_range(quantizers: Iterable[Any], largest: Tensor) -> None:
    for quantizer in quantizers:
        quantizer.reset_amax()
        quantizer.amax = (HEADROOM * largest.float()).clamp(min=_LEAST_RANGE)


def _widen_and_share(model: nn.Module) -> None:
    """A server requantizes fused layers whose scales differ, so they get one between them."""
    sharing = [[q] for q in cache_quantizers(model).values()]
    for group in fused_slots(model).values():
        for part in [group] if group[0].expert is None else [[slot] for slot in group]:
            sharing.append([slot.quantizer for slot in part])
            if not part[0].expert:  # A layer's experts have one between them for their inputs.
                sharing.append([slot.input_quantizer for slot in part])
    for shared in sharing:
        static = shared[0].is_enabled and not isinstance(shared[0].num_bits, int)
        if static and all(q.amax is not None for q in shared):
            set_range(shared, torch.stack([q.amax.max() for q in shared]).max())


def quantizer_stats(model: nn.Module) -> dict[str, int]:
    """Count the quantizers, and refuse one whose scale is missing, NaN or infinite."""
    enabled = enabled_quantizers(model)
    ranges = {name: q._amax for name, q in enabled.items() if hasattr(q, "_amax")}
    for name, quantizer in enabled.items():
        constant = quantizer._dynamic or quantizer._use_constant_amax or quantizer.is_mx_format
        if name not in ranges and not constant:
            raise InputError(f"{name} has no scale: calibration never reached it.")
        state = (*quantizer.buffers(), *quantizer.parameters())
        if not all(x.isfinite().all() for x in state if x.itemsize > 1):
            raise InputError(f"{name} has a scale that is NaN or infinite.")
    return {
        "total": len(tensor_quantizers(model)),
        "enabled": len(enabled),
        "with_amax": len(ranges),
        "positive_amax": sum(bool((amax > 0).all()) for amax in ranges.values()),
        "kv_amax": len(ranges.keys() & cache_quantizers(model).keys()),
    }
