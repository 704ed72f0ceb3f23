"""The user's model: finding it, and refusing early what cannot be used."""

import os
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from paceline.seqpack import InputError
from paceline.specdecode import check_supported

_WEIGHTS = "model*.safetensors"


def _reason(error: Exception) -> str:
    return textwrap.shorten(str(error), 200)


def load_tokenizer(name: str | Path) -> PreTrainedTokenizerBase:
    # Mistral's own format has no chat template, and is preferred wherever vLLM is installed.
    return AutoTokenizer.from_pretrained(name, trust_remote_code=False, mistral_format=False)


@contextmanager
def _reading(model: str | Path) -> Iterator[str]:
    """Yield a Hub name or an absolute path, and explain a failure to read from it."""
    path = Path(os.path.expanduser(model))  # noqa: PTH111  # Path's own raises for unknown users.
    try:
        yield str(path.resolve() if path.exists() else model)
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, StrictDataclassError) as error:
        if path.exists():
            raise InputError(f"Cannot read the model in {model}: {_reason(error)}") from error
        raise InputError(
            f"{model} is neither a folder nor a Hugging Face model that can be read from here. "
            f"Check the name, and run `hf auth login` if it is gated. ({_reason(error)})"
        ) from error


def open_tokenizer(model: str | Path) -> tuple[PreTrainedTokenizerBase, int | None]:
    """A model's tokenizer and, if it has a config that tells, its context length."""
    with _reading(model) as name:
        config, _ = PreTrainedConfig.get_config_dict(name)
        text = config.get("text_config") or config
        tokenizer = load_tokenizer(name)
    # With no files, transformers makes one that knows only its special tokens.
    if set(tokenizer.encode("Hello")) <= set(tokenizer.all_special_ids):
        raise InputError(f"{model} has no tokenizer. Copy its tokenizer files into its folder.")
    return tokenizer, text.get("max_position_embeddings", text.get("n_positions"))


@dataclass(frozen=True)
class Source:
    name: str  # a Hub name, or an absolute path
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    context: int | None

    @classmethod
    def open(cls, model: str | Path) -> "Source":
        """Read a model's config and tokenizer, but not its weights."""
        with _reading(model) as name:
            if Path(name).exists() and not Path(name, "config.json").is_file():
                raise InputError(
                    f"{model} has no config.json. Name a transformers checkpoint's folder."
                )
            config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        if getattr(config, "quantization_config", None):
            raise InputError(f"{model} is already quantized. Name the model that it was made from.")
        if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
            raise InputError(f"{model} is a {config.model_type} model, which does not write text.")
        return cls(name, config, *open_tokenizer(model))

    def for_engine(self) -> "Source":
        """Refuse what the embedded engine cannot chat with."""
        check_supported(self.config)
        if not self.tokenizer.chat_template:
            raise InputError(f"{self.name} has no chat template. Name an instruction-tuned model.")
        return self

    @property
    def parameters(self) -> int:
        with torch.device("meta"):
            return int(AutoModelForCausalLM.from_config(self.config).num_parameters())

    def download(self) -> Path:
        folder = self.name
        if not Path(folder).exists():
            try:
                folder = snapshot_download(self.name, allow_patterns=["*.json", _WEIGHTS])
            except OSError as error:
                raise InputError(f"Cannot download {self.name}: {_reason(error)}") from error
        if not any(Path(folder).glob(_WEIGHTS)):
            raise InputError(f"{self.name} has no safetensors weights. Pickles are never loaded.")
        return Path(folder)

    def load(self, dtype: torch.dtype | str = "auto") -> PreTrainedModel:
        """The model on the CPU, by default in its stored dtype."""
        try:
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                self.name,
                dtype=dtype,
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
            )
        except (OSError, RuntimeError, SafetensorError) as error:
            raise InputError(f"Cannot read the weights of {self.name}: {_reason(error)}") from error
        model, info = loaded
        if missing := sorted(info["missing_keys"]):  # transformers fills them in at random.
            raise InputError(f"{self.name} lacks {len(missing)} weights, such as {missing[0]}.")
        return model.requires_grad_(False)
