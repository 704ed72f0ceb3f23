"""A model's quantizers in a file: their settings and their tensors, with no pickle."""

from ast import literal_eval
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import nn

from paceline.quant.layers import enabled_quantizers, is_quantized, tensor_quantizers
from paceline.quant.placing import convert
from paceline.quant.smoothing import fold
from paceline.seqpack import InputError

FORMAT_VERSION = 1
QUANTIZERS = "quantizers.safetensors"


def save_quantizers(model: nn.Module, path: Path) -> None:
    tensors, settings = {}, {}
    for name, quantizer in tensor_quantizers(model).items():
        state = quantizer.state_dict(keep_vars=True)
        for key, tensor in state.items():
            kind = "parameter" if isinstance(tensor, nn.Parameter) else "buffer"
            tensors[f"{name}/{key}/{kind}"] = tensor.detach().cpu().contiguous()
        if quantizer.is_enabled or state:
            properties = quantizer.get_modelopt_state(properties_only=True)
            given = quantizer.attribute_config_from_modelopt_state(properties)
            if blocks := given.pop("block_sizes", None):  # Either one would clear the other.
                given |= {"axis": None, "block_sizes": dict(blocks)}
            settings[name] = dict(sorted(given.items()))
    # JSON would lose the tuples and integer keys that ModelOpt tells formats apart by.
    save_file(tensors, path, {"format_version": str(FORMAT_VERSION), "settings": repr(settings)})


def restore_quantizers(model: nn.Module, path: Path) -> None:
    """Quantize `model` as the saved one was, with no calibration."""
    original = not enabled_quantizers(model)
    if not is_quantized(model):
        convert(model)
    quantizers, device = tensor_quantizers(model), next(model.parameters()).device
    try:
        with safe_open(path, "pt") as file:
            if int(file.metadata()["format_version"]) > FORMAT_VERSION:
                raise InputError(f"{path} was written by a newer Paceline. Upgrade to open it.")
            listed = {entry.rpartition("/")[0] for entry in file.keys()}  # noqa: SIM118
            for name, quantizer in quantizers.items():
                quantizer.disable()
                for key in [key for key in quantizer.state_dict() if f"{name}/{key}" not in listed]:
                    delattr(quantizer, key)
            for name, given in literal_eval(file.metadata()["settings"]).items():
                quantizers[name].set_from_attribute_config(given)
            for entry in file.keys():  # noqa: SIM118  # It is not a dict.
                name, key, kind = entry.split("/")
                tensor = file.get_tensor(entry).to(device, copy=True)
                if (present := getattr(quantizers[name], key, None)) is not None:
                    present.data.copy_(tensor)  # An optimizer may hold it.
                else:
                    wrap = nn.Parameter if kind == "parameter" else nn.Buffer
                    setattr(quantizers[name], key, wrap(tensor))
    except (OSError, SafetensorError, KeyError, TypeError, SyntaxError) as error:
        raise InputError(f"{path} is damaged, or is another model's ({error}).") from error
    if original:
        fold(model)
