"""Finding what a user named, on disk or on the Hub, and opening its tokenizer."""

import os
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import StrictDataclassError
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from paceline.seqpack import InputError


def reason(error: Exception) -> str:
    return textwrap.shorten(str(error), 200)


def _load_tokenizer(name: str | Path) -> PreTrainedTokenizerBase:
    # Mistral's own format has no chat template, and is preferred wherever vLLM is installed.
    return AutoTokenizer.from_pretrained(name, trust_remote_code=False, mistral_format=False)


@contextmanager
def reading(model: str | Path) -> Iterator[str]:
    """Yield a Hub name or an absolute path, and explain a failure to read from it."""
    path = Path(os.path.expanduser(model))  # noqa: PTH111  # Path's own raises for unknown users.
    try:
        yield str(path.resolve() if path.exists() else model)
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, StrictDataclassError) as error:
        if path.exists():
            raise InputError(f"Cannot read the model in {model}: {reason(error)}") from error
        raise InputError(
            f"{model} is neither a folder nor a Hugging Face model that can be read from here. "
            f"Check the name, and run `hf auth login` if it is gated. ({reason(error)})"
        ) from error


def draft_folder(draft: str | Path) -> Path:
    """From a draft's folder or Hub name, or a result that holds one."""
    with reading(draft) as name:
        if not Path(name).exists():
            name = snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "mask_*"])
    return Path(name, "draft") if Path(name, "draft", "config.json").exists() else Path(name)


def open_tokenizer(model: str | Path) -> tuple[PreTrainedTokenizerBase, int | None]:
    """A model's tokenizer and, if it has a config that tells, its context length."""
    with reading(model) as name:
        config, _ = PreTrainedConfig.get_config_dict(name)
        text = config.get("text_config") or config
        tokenizer = _load_tokenizer(name)
    # With no files, transformers makes one that knows only its special tokens.
    if set(tokenizer.encode("Hello")) <= set(tokenizer.all_special_ids):
        raise InputError(f"{model} has no tokenizer. Copy its tokenizer files into its folder.")
    return tokenizer, text.get("max_position_embeddings", text.get("n_positions"))
