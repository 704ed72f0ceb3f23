"""NeMo RL's flags for models that need special handling."""

from enum import Enum, auto

from paceline.seqpack.errors import InputError


def is_gemma_model(model_name: str) -> bool:
    """Whether a Hub name or a folder holds any kind of Gemma. Only its config is read."""
    from transformers import PreTrainedConfig

    try:
        config, _ = PreTrainedConfig.get_config_dict(model_name)
    except OSError as error:
        raise InputError(f"Cannot read the config of {model_name}: {error}") from error
    if not config:
        raise InputError(f"{model_name} has no config.json.")
    return "gemma" in config.get("model_type", "")


class ModelFlag(Enum):
    SKIP_DTENSOR_TIED_WEIGHTS_CHECK = auto()
    VLLM_LOAD_FORMAT_AUTO = auto()

    def matches(self, model_name: str) -> bool:
        return is_gemma_model(model_name)
