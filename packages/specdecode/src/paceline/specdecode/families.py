"""The model families that Paceline runs."""

from transformers import PreTrainedConfig

from paceline.seqpack import InputError

COMPILED_TYPES = ("llama", "mistral", "qwen2", "qwen3")
# Their layers route to experts, or hand keys on to later ones, so they run as they are.
_DRAFTED_TYPES = (*COMPILED_TYPES, "qwen3_moe", "gemma4", "gemma4_text")
MODEL_TYPES = (*_DRAFTED_TYPES, "gemma3_text")


def takes_draft(config: PreTrainedConfig) -> bool:
    """Whether vLLM hands this family's states to a trained draft. Any can use n-gram lookup."""
    return config.model_type in _DRAFTED_TYPES


def check_supported(config: PreTrainedConfig) -> None:
    """Refuse a model family that the engine has not been checked against."""
    if config.model_type not in MODEL_TYPES:
        raise InputError(
            f"{config.name_or_path} is a {config.model_type} model. "
            f"Paceline runs these model types: {', '.join(MODEL_TYPES)}."
        )
    rope = config.get_text_config().rope_parameters.get("rope_type")
    if rope in ("dynamic", "longrope"):
        raise InputError(
            f"{config.name_or_path} has {rope} rotary scaling, which changes with a pass's length, "
            "so a draft would change its output. Use a model with fixed scaling, such as yarn."
        )
