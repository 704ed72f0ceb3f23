"""A LoRA adapter as the user's model: finding its base, and merging the two."""

import json
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import nn
from transformers import PreTrainedModel

from paceline.seqpack import InputError

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def adapter_base(folder: Path) -> str | None:
    """The model that `folder` adapts, or None if it holds no adapter."""
    if not (folder / _CONFIG).is_file():
        return None
    config = json.loads((folder / _CONFIG).read_bytes())
    if (kind := config["peft_type"]) != "LORA":
        raise InputError(f"{folder} is a {kind} adapter. Merge it with peft, and name the result.")
    if not (folder / _WEIGHTS).is_file():
        raise InputError(f"{folder} has no {_WEIGHTS}. Pickles are never loaded.")
    if not (base := config.get("base_model_name_or_path")):
        raise InputError(f"Set base_model_name_or_path in {folder / _CONFIG}.")
    return str(base)


def merged(base: PreTrainedModel, folder: Path) -> PreTrainedModel:
    from peft import PeftConfig, get_peft_model, set_peft_model_state_dict

    weights, head = load_file(folder / _WEIGHTS), base.get_output_embeddings()
    if any(end in name for name in weights for end in ("embed_tokens", "lm_head")):
        # Otherwise an update to one of a tied pair would be merged into both.
        head.weight = nn.Parameter(head.weight.clone())
        base.config.tie_word_embeddings = base.config.get_text_config().tie_word_embeddings = False
    adapted: Any = get_peft_model(base, PeftConfig.from_pretrained(str(folder)))
    loaded: Any = set_peft_model_state_dict(adapted, weights)
    # peft passes over these, and would leave the base as it was.
    if odd := loaded.unexpected_keys or [key for key in loaded.missing_keys if "lora_" in key]:
        raise InputError(f"{folder} does not fit its base model: they disagree on {odd[0]}.")
    model: PreTrainedModel = adapted.merge_and_unload()
    return model
