"""The `quantization_config` that tells a loader how a checkpoint is quantized."""

from typing import Any

from torch import nn

from paceline.quant.formats import FORMATS, GROUP_SIZES, Format
from paceline.quant.grids import NVFP4_BLOCK
from paceline.quant.layers import slots
from paceline.quant.placing import cache_quantizers
from paceline.quant.stream import Layout, rounding_of
from paceline.seqpack import InputError

_CHANNELS = {"num_bits": 8, "type": "int", "symmetric": True, "strategy": "channel"}
_FP8 = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "tensor", "dynamic": False}
_NVFP4 = _FP8 | {"num_bits": 4, "strategy": "tensor_group", "group_size": NVFP4_BLOCK}
_NVFP4 |= {"scale_dtype": "torch.float8_e4m3fn"}
_STORAGE = {"w8a8": "int-quantized", "fp8": "float-quantized", "nvfp4": "nvfp4-pack-quantized"}


def _arguments(format: Format, group: int) -> dict[str, Any]:
    tokens = _CHANNELS | {"strategy": "token", "dynamic": True}
    both: Any = {
        "int8": [_CHANNELS],
        "w8a8": [_CHANNELS, tokens],
        "int4": [_CHANNELS | {"num_bits": 4, "strategy": "group", "group_size": group}],
        "fp8": [_FP8, _FP8],
        "nvfp4": [_NVFP4, _NVFP4 | {"dynamic": "local"}],
    }
    return dict(zip(("weights", "input_activations"), both[format.name], strict=False))


def describe(model: nn.Module, layout: Layout) -> dict[str, Any]:
    quantized = list(slots(model))
    rounding, layers = rounding_of(quantized), {slot.layer for slot in quantized}
    format, cached = rounding.format, [q.is_enabled for q in cache_quantizers(model).values()]
    ignored = [n for n, m in model.named_modules() if isinstance(m, nn.Linear) and n not in layers]
    experts = {slot.layer for slot in slots(model, enabled=False) if slot.expert is not None}
    if experts - layers:  # Neither transformers nor vLLM then finds the experts' names.
        raise InputError(
            f"{min(experts - layers)} is in floats, but experts can only be quantized."
        )
    # A server builds a router as a linear layer, whatever it is here.
    routers = (f"{name.rpartition('.')[0]}.gate" for name in sorted(experts))
    ignored += [name for name in routers if name in dict(model.named_modules())]
    config = {
        "config_groups": {"group_0": {"targets": ["Linear"], **_arguments(format, rounding.group)}},
        "ignore": list(dict.fromkeys(ignored)),
        **({"kv_cache_scheme": _FP8} if any(cached) else {}),
    }
    if layout == "modelopt":
        group = {"group_size": rounding.group} if rounding.group else {}
        return {"quant_method": layout, "quant_algo": format.name.upper(), **group, **config}
    storage = _STORAGE.get(format.name, "pack-quantized")
    return {
        "quant_method": layout,
        "format": storage,
        "quantization_status": "compressed",
        **config,
    }


def modelopt_file(described: dict[str, Any]) -> dict[str, Any]:
    """`hf_quant_config.json`, which TensorRT-LLM and SGLang read."""
    settings: dict[str, Any] = {
        key: described[key] for key in ("quant_algo", "group_size") if key in described
    }
    settings["kv_cache_quant_algo"] = "FP8" if "kv_cache_scheme" in described else None
    settings["exclude_modules"] = described["ignore"]
    return {"producer": {"name": "modelopt"}, "quantization": settings}


def own_format(config: Any) -> Format | None:
    """The format of a checkpoint with this transformers config, if `load_quantized` reads it."""
    described = getattr(config, "quantization_config", None) or {}
    groups = [*described.get("config_groups", {}).values()]
    if described.get("quant_method") != "compressed-tensors":
        return None
    for format in FORMATS.values():
        if any(groups == [{"targets": ["Linear"], **_arguments(format, n)}] for n in GROUP_SIZES):
            return format
    return None
