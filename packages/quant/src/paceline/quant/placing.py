"""Putting ModelOpt's quantizers on a model, and choosing which of them are switched on."""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from paceline.quant.formats import FORMATS, GROUP_SIZES, Scheme
from paceline.quant.grids import E2M1, E4M3, INT4, INT8, NVFP4_BLOCK, rounded
from paceline.quant.layers import Slot, fused_slots, slots, tensor_quantizers
from paceline.quant.weights import fake_weight, unit_of
from paceline.seqpack import InputError

WEIGHT_BACKEND, _INPUT_BACKEND = "paceline", "paceline_input"
_IN_DECODER = re.compile(r"(?!.*(vision|audio))(.*\.)?layers\.\d+\.")
# Routers choose by small margins, and servers read them and Gemma's per-layer inputs as floats.
_LEFT_ALONE = re.compile(r"\.(gate|router|shared_expert_gate|per_layer_\w+|\w*norm)(\.|$)")
_BLOCKS = {-1: NVFP4_BLOCK, "type": "dynamic", "scale_bits": (4, 3)}
_ATTRIBUTES: dict[Any, dict[str, Any]] = {
    INT8: {"num_bits": 8, "axis": 0},
    INT4: {"num_bits": 4, "axis": 0},
    E4M3: {"num_bits": (4, 3), "axis": None},
    E2M1: {"num_bits": (2, 1), "block_sizes": _BLOCKS},
}
_INPUT_ATTRIBUTES = _ATTRIBUTES | {
    INT8: {"num_bits": 8, "type": "dynamic", "backend": _INPUT_BACKEND},
    E2M1: _ATTRIBUTES[E2M1] | {"backend": _INPUT_BACKEND},
}


@contextmanager
def modelopt() -> Iterator[Any]:
    """Its quantization module, kept from printing. The import takes seconds, so it waits."""
    with redirect_stdout(io.StringIO()):
        with warnings.catch_warnings(action="ignore"):  # Megatron lists the kernels that it lacks.
            import modelopt.torch.quantization as mtq
            from modelopt.torch.quantization.nn.modules import tensor_quantizer as registry

        for name, function in ((WEIGHT_BACKEND, fake_weight), (_INPUT_BACKEND, _fake_input)):
            if not registry.is_registered_quant_backend(name):
                registry.register_quant_backend(name, function)
        yield mtq


def _fake_input(x: Tensor, quantizer: Any) -> Tensor:
    """ModelOpt's NVFP4 needs CUDA, and its INT8 fixes a token's axes at the first input's rank."""
    grid = INT8 if quantizer.num_bits == 8 else E2M1
    result = rounded(x.detach(), grid, unit_of(quantizer))
    return result + (x - x.detach()) if x.requires_grad else result


def convert(model: nn.Module) -> None:
    """Give `model` its quantizers, all switched off."""
    nothing = {"quant_cfg": [{"quantizer_name": "*", "enable": False}], "algorithm": None}
    with modelopt() as mtq:
        mtq.quantize(model, nothing)


def place(model: nn.Module, scheme: Scheme, dtype: torch.dtype) -> None:
    """Switch on, uncalibrated, the quantizers of a converted model that `scheme` asks for."""
    format, chosen = FORMATS[scheme.format], _chosen(model, scheme.keep)
    settings: dict[str, Any] = {"format": format.name, "group": _group_size(chosen, scheme)}
    settings["dtype"] = str(dtype).removeprefix("torch.")
    backend = {"backend": WEIGHT_BACKEND, "backend_extra_args": settings}
    on = {"enable": True}
    for slot in chosen:
        slot.quantizer.set_from_attribute_config(on | _ATTRIBUTES[format.weights] | backend)
        if format.activations:
            slot.input_quantizer.set_from_attribute_config(
                on | _INPUT_ATTRIBUTES[format.activations]
            )
    if scheme.kv_cache:
        if not (cached := cache_quantizers(model)):
            raise InputError("ModelOpt cannot quantize the KV cache of this model's attention.")
        for quantizer in cached.values():
            quantizer.set_from_attribute_config(on | _ATTRIBUTES[E4M3])


def cache_quantizers(model: nn.Module) -> dict[str, Any]:
    """Those of the keys and values, switched on or not."""
    ends, found = ("k_bmm_quantizer", "v_bmm_quantizer"), tensor_quantizers(model).items()
    return {name: q for name, q in found if name.endswith(ends) and _IN_DECODER.match(name)}


def _chosen(model: nn.Module, keep: tuple[str, ...]) -> list[Slot]:
    groups = [
        group
        for name, group in fused_slots(model, enabled=False).items()
        if _IN_DECODER.match(name) and not _LEFT_ALONE.search(name) and group[0].weight.ndim == 2
    ]
    for pattern in keep:
        if not any(fnmatchcase(slot.layer, pattern) for slot in slots(model, enabled=False)):
            raise InputError(f"keep has {pattern}, but the model has no linear layer of that name.")
        named = [g for g in groups if any(fnmatchcase(slot.layer, pattern) for slot in g)]
        if experts := [group[0].layer for group in named if group[0].expert is not None]:
            raise InputError(
                f"keep has {pattern}, which takes in {experts[0]}. Experts cannot be kept in "
                "floats: name the layers around them."
            )
        kept = {group[0].layer for group in named}
        groups = [group for group in groups if group[0].layer not in kept]
    if not groups:
        raise InputError("The model has no decoder layer left to quantize.")
    return [slot for group in groups for slot in group]


def _group_size(chosen: list[Slot], scheme: Scheme) -> int:
    sizes: Any = {"int4": GROUP_SIZES, "nvfp4": [NVFP4_BLOCK]}.get(scheme.format, [0])
    for size in [scheme.group_size] if scheme.group_size else sizes:
        odd = [slot for slot in chosen if slot.weight.shape[1] % (size or 1)]
        if not odd:
            return int(size)
    raise InputError(
        f"{odd[0].layer} reads {odd[0].weight.shape[1]} values, which {scheme.format}'s groups of "
        f"{size} do not divide. Keep such layers in floats, or use int8 or fp8."
    )
