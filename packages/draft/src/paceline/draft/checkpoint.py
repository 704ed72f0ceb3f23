"""Draft checkpoints, which vLLM loads."""

import json
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.initialization import no_init_weights

from paceline.draft.config import BlockConfig, DraftConfig
from paceline.draft.formats import describe, interpret
from paceline.draft.methods import build, embedding_of
from paceline.draft.model import Draft
from paceline.seqpack import InputError

_WEIGHTS, _EMBEDDING = "model*.safetensors", "embed_tokens.weight"


def save_draft(
    draft: Draft,
    folder: str | Path,
    verifier: str | Path,
    target: PreTrainedModel,
    speculative_tokens: int = 3,
) -> None:
    """Write the speculators format, in the target's dtype. `verifier` is its Hub name or folder."""
    folder, config = Path(folder), draft.config
    dtype = str(target.config.dtype or "float32").removeprefix("torch.")
    folder.mkdir(parents=True, exist_ok=True)
    weights: dict[str, Tensor] = dict(draft.named_parameters())
    if config.method == "eagle3":
        # Without one, speculators runs on uninitialized memory. vLLM drops a copy of the target's.
        weights.setdefault(_EMBEDDING, embedding_of(target))
    weights = {
        k: v.detach().to("cpu", getattr(torch, dtype), copy=True) for k, v in weights.items()
    }
    if config.draft_vocab_size < config.layer.vocab_size:  # vLLM has no map for a full vocabulary.
        weights["d2t"] = draft.d2t.cpu()
        weights["t2d"] = torch.isin(torch.arange(config.layer.vocab_size), draft.vocabulary.cpu())
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    description = describe(config, str(verifier), target.config, speculative_tokens)
    _write_config(folder, description | {"dtype": dtype})
    # safetensors leaves a file to its owner alone, which would shut out a server's account.
    shutil.copymode(folder / "config.json", folder / "model.safetensors")


def point_draft_at(folder: str | Path, verifier: str | Path, speculative_tokens: int) -> None:
    """Change the target and the number of guesses that a saved draft names for `vllm serve`."""
    description = json.loads(Path(folder, "config.json").read_bytes())
    serving = description["speculators_config"]
    serving["verifier"]["name_or_path"] = str(verifier)
    serving["proposal_methods"][0]["speculative_tokens"] = speculative_tokens
    _write_config(Path(folder), description)


def _write_config(folder: Path, description: object) -> None:
    (folder / "config.json").write_text(json.dumps(description, indent=2) + "\n")


def read_draft_config(folder: str | Path, target: PreTrainedConfig | None = None) -> DraftConfig:
    """Refuse a draft that cannot be run or does not fit `target`, with no weight read."""
    file = Path(folder, "config.json")
    try:
        config = interpret(json.loads(file.read_bytes()), target)
        if target is not None:
            config.check_fits(target)
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from error
    except InputError as error:
        raise InputError(f"Cannot use {folder}. {error}") from error
    except KeyError as error:
        raise InputError(f"{file} has no {error.args[0]}.") from error
    except (ValueError, TypeError, AttributeError, StrictDataclassError) as error:
        raise InputError(f"{file} is damaged: {' '.join(str(error).split())}") from error
    if not any(Path(folder).glob(_WEIGHTS)):
        raise InputError(f"{folder} has no safetensors weights. Pickles are never loaded.")
    if Path(folder, "mask_embedding.pt").exists():
        raise InputError(f"{folder} needs its mask_embedding.pt. Pickles are never loaded.")
    return config


def load_draft(
    folder: str | Path, target: PreTrainedModel | None = None, *, refresh: bool = False
) -> Draft:
    """Load the speculators format or `LlamaForCausalLMEagle3`, on the CPU and in its stored dtype.

    With `target`, the two are checked to fit, and it supplies what the checkpoint leaves out. As in
    vLLM, a stored embedding is kept if it is not the target's. To `refresh` a draft is to train it
    on: it then reads the target's embedding, and attends as vLLM will have it attend.
    """
    config = read_draft_config(folder, target.config if target else None)
    weights = _read_weights(Path(folder))
    if (own := weights.pop(_EMBEDDING, None)) is not None and not refresh:
        shared = embedding_of(target) if target else None
        if shared is None or not torch.equal(own.to(shared), shared):
            weights[_EMBEDDING] = own
    if refresh and isinstance(config, BlockConfig):
        config = config.as_served()
    with no_init_weights():
        draft = build(replace(config, own_embedding=_EMBEDDING in weights))
    if config.draft_vocab_size == config.layer.vocab_size:
        weights["d2t"] = draft.d2t
        if target is not None and "lm_head.weight" not in weights:
            weights["lm_head.weight"] = target.get_output_embeddings().weight.detach().cpu()
    _check_shapes(folder, weights, draft.state_dict())
    draft.load_state_dict(weights, assign=True)
    if not 0 <= draft.vocabulary.min() <= draft.vocabulary.max() < config.layer.vocab_size:
        raise InputError(f"d2t in {folder} leads outside the vocabulary. It must hold offsets.")
    return draft


def _read_weights(folder: Path) -> dict[str, Tensor]:
    files = folder.glob(_WEIGHTS)
    try:
        stored = {name: tensor for file in files for name, tensor in load_file(file).items()}
    except (OSError, SafetensorError) as error:
        raise InputError(f"The weights in {folder} are damaged: {error}") from error
    return {
        name.replace("midlayer.", "layers.0."): tensor
        for name, tensor in stored.items()
        if name != "t2d" and not name.startswith("verifier_")  # Only a trainer reads these.
    }


def _check_shapes(
    folder: str | Path, found: Mapping[str, Tensor], due: Mapping[str, Tensor]
) -> None:
    for name in sorted(found.keys() | due.keys()):
        has, needs = (list(side[name].shape) if name in side else "none" for side in (found, due))
        if has != needs:
            raise InputError(f"For {name}, {folder} has {has}, but its config.json means {needs}.")
