"""Writing and reading INT8-weight checkpoints in the compressed-tensors format."""

import copy
import json
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch.nn.functional as F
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

from paceline.quant.packing import unpack
from paceline.quant.quantizers import quantized_layers
from paceline.quant.stream import compressed_weights
from paceline.seqpack import InputError

_WEIGHTS = {"num_bits": 8, "type": "int", "symmetric": True, "strategy": "channel"}


class Int8Linear(nn.Module):
    """A linear layer as the checkpoint holds it. Its forward is the plain, slow definition."""

    def __init__(self, weight: Tensor, scale: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight = nn.Buffer(weight)  # int8 [out, in]
        self.scale = nn.Buffer(scale)  # [out, 1]
        self.bias = None if bias is None else nn.Buffer(bias)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight * self.scale.to(x.dtype), self.bias)


def save_quantized(
    model: PreTrainedModel,
    folder: str | Path,
    shard_bytes: int = 2**31,
    on_progress: Callable[[float], object] = lambda done: None,
) -> None:
    """Write a model that `quantize` prepared, holding at most one shard beside it."""
    folder, quantized = Path(folder), quantized_layers(model)
    folder.mkdir(parents=True, exist_ok=True)

    def reported() -> Iterator[tuple[str, Tensor]]:
        total = len(list(model.parameters())) + 2 * len(quantized)
        for count, item in enumerate(compressed_weights(model), 1):
            yield item
            on_progress(count / total)

    _save_shards(reported(), folder, shard_bytes)
    linear = [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear)]
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    config.quantization_config = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": _WEIGHTS}},
        "ignore": [name for name in linear if name not in quantized],
    }
    config.save_pretrained(folder)
    # safetensors leaves a file to its owner alone, which would shut out a server's account.
    for file in folder.glob("*.safetensors"):
        shutil.copymode(folder / "config.json", file)
    # save_pretrained refuses settings that many published models have, such as an unused top_p.
    model.generation_config.to_json_file(folder / "generation_config.json")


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


def is_own_format(config: PreTrainedConfig) -> bool:
    """Whether `load_quantized` reads the checkpoint that has this config."""
    groups = (getattr(config, "quantization_config", None) or {}).get("config_groups", {}).values()
    return [(g.get("weights"), g.get("input_activations")) for g in groups] == [(_WEIGHTS, None)]


def load_quantized(folder: str | Path) -> PreTrainedModel:
    """Load what `save_quantized` wrote, on the CPU, with its weights still in int8."""
    config = AutoConfig.from_pretrained(folder)
    if not is_own_format(config):
        raise InputError(f"{folder} is not an INT8-weight checkpoint that Paceline wrote.")
    del config.quantization_config
    with no_init_weights():  # The float weights are never written to, so they take no memory.
        model: PreTrainedModel = AutoModelForCausalLM.from_config(config)
    model.generation_config = GenerationConfig.from_pretrained(folder)

    weights: dict[str, Tensor] = {}
    for file in sorted(Path(folder).glob("*.safetensors")):
        weights |= load_file(file)
    for name, layer in list(model.named_modules()):
        if (packed := weights.pop(f"{name}.weight_packed", None)) is not None:
            levels = unpack(packed, columns=int(weights.pop(f"{name}.weight_shape")[1]))
            scale = weights.pop(f"{name}.weight_scale")
            weights |= {f"{name}.weight": levels, f"{name}.scale": scale}
            model.set_submodule(name, Int8Linear(levels, scale, layer.bias))
    if config.tie_word_embeddings:
        weights.setdefault("lm_head.weight", weights["model.embed_tokens.weight"])
    model.load_state_dict(weights, assign=True)
    return model.eval().requires_grad_(False)
