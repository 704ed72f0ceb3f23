"""Where LoRA goes."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from paceline.seqpack import InputError

_DEFAULT = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


def lora_targets(model: Any, endings: Sequence[str] | None = None) -> list[str]:
    """Names for peft: the decoder's attention and dense MLPs, or its layers with these `endings`.

    The encoder shares those weights. An adapter on its side too would be merged into them twice.
    """
    layers = model.model.decoder.layers.named_modules(prefix="model.decoder.layers")
    linear = [name for name, layer in layers if isinstance(layer, nn.Linear)]
    for ending in endings or ():
        if not any(f".{name}".endswith(f".{ending}") for name in linear):
            raise InputError(
                f"lora.targets has {ending}, but the decoder has no such linear layer."
            )
    wanted = tuple(f".{ending}" for ending in endings or _DEFAULT)
    return [name for name in linear if f".{name}".endswith(wanted)]
