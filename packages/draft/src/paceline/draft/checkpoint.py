"""Draft checkpoints in the speculators format, which vLLM loads."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import MistralConfig, PreTrainedConfig
from transformers.initialization import no_init_weights

from paceline.draft.config import LAYER_FIELDS, Eagle3Config
from paceline.draft.eagle3 import Eagle3
from paceline.seqpack import InputError

# Always written out, because readers differ on their defaults.
_VARIANT = {
    "speculators_model_type": "eagle3",
    "norm_before_residual": False,
    "fc_norm": True,
    "norm_output": True,
}


def save_draft(
    draft: Eagle3,
    folder: str | Path,
    verifier: str | Path,
    target: PreTrainedConfig,
    speculative_tokens: int = 3,
) -> None:
    """Write `draft` in the dtype of its target. `verifier` is that target's Hub name or folder."""
    folder, config = Path(folder), draft.config
    dtype = getattr(torch, str(target.dtype or "float32").removeprefix("torch."))
    folder.mkdir(parents=True, exist_ok=True)
    weights = {name: p.detach().to("cpu", dtype) for name, p in draft.named_parameters()}
    if config.draft_vocab_size < config.layer.vocab_size:  # vLLM has no map for a full vocabulary.
        weights["d2t"] = draft.d2t.cpu()
        weights["t2d"] = torch.isin(torch.arange(config.layer.vocab_size), draft.vocabulary.cpu())
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})

    layer = {name: getattr(config.layer, name) for name in (*LAYER_FIELDS, "hidden_act")}
    layer |= {"model_type": "llama", "num_hidden_layers": 1}
    layer["num_aux_hidden_states"] = len(config.taps)
    description = _VARIANT | {
        "architectures": ["Eagle3DraftModel"],
        "dtype": str(dtype).removeprefix("torch."),
        "draft_vocab_size": config.draft_vocab_size,
        "eagle_aux_hidden_state_layer_ids": config.taps,
        "transformer_layer_config": layer,
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [
                {"proposal_type": "greedy", "speculative_tokens": speculative_tokens}
            ],
            "verifier": {
                "name_or_path": str(verifier),
                "architectures": target.architectures,
            },
        },
    }
    (folder / "config.json").write_text(json.dumps(description, indent=2) + "\n")
    # safetensors leaves a file to its owner alone, which would shut out a server's account.
    shutil.copymode(folder / "config.json", folder / "model.safetensors")


def load_draft(folder: str | Path) -> Eagle3:
    """Load what `save_draft` wrote, on the CPU and in its stored dtype."""
    description = json.loads(Path(folder, "config.json").read_bytes())
    for key, expected in _VARIANT.items():
        if description.get(key) != expected:
            raise InputError(
                f"{folder} has {key}={description.get(key)}. Paceline runs drafts with {expected}."
            )
    layer = description["transformer_layer_config"]
    config = Eagle3Config(
        MistralConfig(num_hidden_layers=1, **{name: layer[name] for name in LAYER_FIELDS}),
        tuple(description["eagle_aux_hidden_state_layer_ids"]),
        description["draft_vocab_size"],
    )
    with no_init_weights():
        draft = Eagle3(config)
    weights = load_file(Path(folder, "model.safetensors"))
    weights.pop("t2d", None)
    if config.draft_vocab_size == config.layer.vocab_size:
        weights.setdefault("d2t", draft.d2t)
    draft.load_state_dict(weights, assign=True)
    return draft
