"""Writing a quantized checkpoint, and reading it back."""

import copy
import json
import logging
import shutil
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.initialization import no_init_weights

from paceline.quant.description import describe, modelopt_file, own_format
from paceline.quant.formats import Format
from paceline.quant.layers import slots
from paceline.quant.reference import own_state
from paceline.quant.stored import SeparateExperts, StoredLinear
from paceline.quant.stream import (
    Layout,
    compressed_weights,
    rounding_of,
    slots_by_parameter,
    stored_layers,
)
from paceline.quant.weights import quantized
from paceline.seqpack import InputError


def save_quantized(
    model: PreTrainedModel,
    folder: str | Path,
    shard_bytes: int = 2**31,
    on_progress: Callable[[float], object] = lambda done: None,
    layout: Layout = "compressed-tensors",
) -> None:
    """Write a model that `quantize` prepared, holding at most one shard beside it."""
    folder, config = Path(folder), copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], rounding_of(slots(model)).dtype
    config.get_text_config().dtype = config.dtype
    config.quantization_config = describe(model, layout)
    _warn_of_experts(model)
    folder.mkdir(parents=True, exist_ok=True)
    modules = {name.rpartition(".")[0]: None for name in own_state(model)}
    done = {name: number / len(modules) for number, name in enumerate(modules)}

    def reported() -> Iterator[tuple[str, Tensor]]:
        for name, tensor in compressed_weights(model, layout):
            yield name, tensor
            if share := done.pop(name.rpartition(".")[0], None):
                on_progress(share)

    _save_shards(reported(), folder, shard_bytes)
    config.save_pretrained(folder)
    if layout == "modelopt":
        text = json.dumps(modelopt_file(config.quantization_config), indent=2)
        (folder / "hf_quant_config.json").write_text(text)
    # safetensors leaves a file to its owner alone, which would shut out a server's account.
    for file in folder.glob("*.safetensors"):
        shutil.copymode(folder / "config.json", file)
    # save_pretrained refuses settings that many published models have, such as an unused top_p.
    model.generation_config.to_json_file(folder / "generation_config.json")


def _warn_of_experts(model: PreTrainedModel) -> None:
    experts = [slot for slot in slots(model) if slot.expert is not None]
    gemma = model.config.model_type.startswith("gemma4")
    if experts and (gemma or rounding_of(experts).format.name in ("w8a8", "nvfp4")):
        logging.getLogger(__name__).warning(
            "transformers cannot read these experts, and may not say so. Load the checkpoint with "
            "vLLM or paceline.quant.load_quantized."
        )


def _save_shards(weights: Iterable[tuple[str, Tensor]], folder: Path, shard_bytes: int) -> None:
    files: dict[str, str] = {}
    shard: dict[str, Tensor] = {}

    def flush(file: str) -> None:
        save_file(shard, folder / file, metadata={"format": "pt"})
        files.update(dict.fromkeys(shard, file))
        shard.clear()

    count = held = total = 0
    for name, tensor in weights:
        if shard and held + tensor.nbytes > shard_bytes:
            count, held = count + 1, 0
            flush(f"model-{count:05}.safetensors")
        shard[name] = tensor.cpu().contiguous()
        held, total = held + tensor.nbytes, total + tensor.nbytes
    flush(f"model-{count + 1:05}.safetensors" if count else "model.safetensors")
    if count:
        index = {"metadata": {"total_size": total}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def load_quantized(folder: str | Path) -> PreTrainedModel:
    """Load what `save_quantized` wrote, on the CPU, with its weights still in their format."""
    config = AutoConfig.from_pretrained(folder)
    if not (format := own_format(config)):
        raise InputError(f"{folder} is not a compressed-tensors checkpoint that Paceline wrote.")
    del config.quantization_config
    files = sorted(Path(folder).glob("*.safetensors"))
    model = from_weights(
        config, {k: x for file in files for k, x in load_file(file).items()}, format
    )
    model.generation_config = GenerationConfig.from_pretrained(folder)
    return model


def from_weights(
    config: PreTrainedConfig, stored: Mapping[str, Tensor], format: Format | None
) -> PreTrainedModel:
    """A model around all of a checkpoint's tensors. With no `format`, they are floats."""
    with no_init_weights():  # The float weights are never written to, so they take no memory.
        model: PreTrainedModel = AutoModelForCausalLM.from_config(copy.deepcopy(config))
    try:
        _assign(model, stored, format)
    except KeyError as error:
        raise InputError(f"The weights lack a tensor: {error.args[0]}.") from error
    except (RuntimeError, AttributeError) as error:
        cause = textwrap.shorten(str(error), 300)
        raise InputError(f"The weights do not fit the model's config. {cause}") from error
    return model.eval().requires_grad_(False)


def _assign(model: PreTrainedModel, stored: Mapping[str, Tensor], format: Format | None) -> None:
    by_module: dict[str, dict[str, Tensor]] = {}
    for name, tensor in stored.items():
        by_module.setdefault(name.rpartition(".")[0], {})[name.rpartition(".")[2]] = tensor
    for name, module in list(model.named_modules()):
        if f"{name}.0.down_proj" in by_module:
            model.set_submodule(name, SeparateExperts(module))
    weights: dict[str, Tensor] = {}
    for name, fields in by_module.items():
        if format and fields.keys() & {"weight_scale", "weight_packed"}:
            due, layer = model.get_submodule(name), StoredLinear(format, fields, fields.get("bias"))
            if layer.shape != (shape := due.get_parameter("weight").shape) and shape != (1, 1):
                raise RuntimeError(f"{name} is {list(layer.shape)}, and not {list(shape)}.")
            model.set_submodule(name, layer)
            fields = layer.state_dict()
        for key in fields.keys() & {"k_scale", "v_scale"}:
            setattr(model.get_submodule(name), key, nn.Buffer(fields[key]))
        weights |= {f"{name}.{key}": tensor for key, tensor in fields.items()}
    for tied, source in model.get_expanded_tied_weights_keys(all_submodels=True).items():
        weights.setdefault(tied, weights[source])
    model.load_state_dict(weights, assign=True)


@torch.no_grad()
def check_export(model: PreTrainedModel, folder: str | Path) -> None:
    """Reload the checkpoint, and refuse it unless each matrix is the one that `model` uses."""
    loaded, found = load_quantized(folder), slots_by_parameter(model)
    for name, tensor in own_state(model).items():
        for slot in found.get(id(tensor), ()):
            used = quantized(slot.weight, slot.quantizer, torch.float32)
            for layer, rows in stored_layers(slot, name):
                stored: Tensor = loaded.get_submodule(layer).to(used.device).dequantized()  # type: ignore[operator]
                loaded.set_submodule(layer, nn.Identity())
                if not torch.allclose(stored, used[rows], rtol=1e-5, atol=0):
                    raise RuntimeError(f"{layer} in {folder} differs from the quantized model's.")
