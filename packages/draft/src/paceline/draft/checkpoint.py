"""Draft checkpoints, which vLLM loads."""

import json
import shutil
from collections.abc import Iterator, Mapping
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


def draft_weights(draft: Draft) -> Iterator[tuple[str, Tensor]]:
    """Yield the draft's own tensors, named as in its checkpoint."""
    yield from ((name, weight.detach()) for name, weight in draft.named_parameters())
    if draft.config.draft_vocab_size < (size := draft.config.layer.vocab_size):
        yield "d2t", draft.d2t  # vLLM has no map for a full vocabulary.
        yield "t2d", torch.isin(torch.arange(size), draft.vocabulary.cpu())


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
    weights = dict(draft_weights(draft))
    if config.method == "eagle3":
        # Without one, speculators runs on uninitialized memory. vLLM drops a copy of the target's.
        weights.setdefault(_EMBEDDING, embedding_of(target))
    weights = {
        name: x.to("cpu", getattr(torch, dtype) if x.is_floating_point() else None, copy=True)
        for name, x in weights.items()
    }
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


def read_draft_config(
    folder: str | Path, target: PreTrainedConfig | None = None, fitting: bool = True
) -> DraftConfig:
    """Refuse a draft that cannot be run or, if `fitting`, does not fit `target`."""
    file = Path(folder, "config.json")
    try:
        config = interpret(json.loads(file.read_bytes()), target)
        if target is not None and fitting:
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
    head = target.get_output_embeddings().weight if target else None
    return draft_from_weights(config, weights, head, folder)


def draft_from_weights(
    config: DraftConfig, stored: Mapping[str, Tensor], head: Tensor | None, origin: str | Path
) -> Draft:
    """A draft around a checkpoint's tensors. A full vocabulary may leave `head` to the target."""
    weights = {
        name.replace("midlayer.", "layers.0."): tensor
        for name, tensor in stored.items()
        if name != "t2d" and not name.startswith("verifier_")  # Only a trainer reads these.
    }
    with no_init_weights():
        draft = build(replace(config, own_embedding=_EMBEDDING in weights))
    if config.draft_vocab_size == config.layer.vocab_size:
        weights["d2t"] = draft.d2t
        if head is not None and "lm_head.weight" not in weights:
            weights["lm_head.weight"] = head.detach().cpu()
    _check_shapes(origin, weights, draft.state_dict())
    draft.load_state_dict(weights, assign=True)
    if not 0 <= draft.vocabulary.min() <= draft.vocabulary.max() < config.layer.vocab_size:
        raise InputError(f"d2t in {origin} leads outside the vocabulary. It must hold offsets.")
    return draft


def check_weights(folder: Path, config: DraftConfig) -> None:
    """Refuse weights that are damaged, or are not those of `config`."""
    head = torch.empty(config.layer.vocab_size, config.layer.hidden_size)  # It is never touched.
    draft_from_weights(config, _read_weights(folder), head, folder)


def _read_weights(folder: Path) -> dict[str, Tensor]:
    try:
        return {k: x for file in folder.glob(_WEIGHTS) for k, x in load_file(file).items()}
    except (OSError, SafetensorError) as error:
        raise InputError(f"The weights in {folder} are damaged: {error}") from error


def _check_shapes(
    folder: str | Path, found: Mapping[str, Tensor], due: Mapping[str, Tensor]
) -> None:
    for name in sorted(found.keys() | due.keys()):
        has, needs = (list(side[name].shape) if name in side else "none" for side in (found, due))
        if has != needs:
            raise InputError(f"For {name}, {folder} has {has}, but its config.json means {needs}.")
