"""Training states from vLLM, by its `extract_hidden_states` method."""

import fcntl
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors import safe_open
from safetensors.torch import load
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from paceline.seqpack import InputError
from paceline.specdecode.completion import Decoding
from paceline.specdecode.deployment import Deployment

REQUEST = {"kv_transfer_params": {"include_output_tokens": True}}


@dataclass(frozen=True)
class Extraction:
    """vLLM writes each answer's states to `folder`. It cannot speculate at the same time."""

    deployment: Deployment
    taps: tuple[int, ...]
    folder: Path

    @cached_property
    def _layers(self) -> list[int]:
        return sorted({*self.taps, self.deployment.config.get_text_config().num_hidden_layers})

    @property
    def served(self) -> Deployment:
        """What to start vLLM with."""
        layers = {"hf_config": {"eagle_aux_hidden_state_layer_ids": self._layers}}
        method = {"method": "extract_hidden_states", "num_speculative_tokens": 1}
        connector = {"kv_connector": "ExampleHiddenStatesConnector", "kv_role": "kv_producer"}
        storage = {"shared_storage_path": str(self.folder.resolve())}
        options = {
            "speculative_config": method | {"draft_model_config": layers},
            "kv_transfer_config": connector | {"kv_connector_extra_config": storage},
        }
        return replace(self.deployment, options={**self.deployment.options, **options})

    @torch.no_grad()
    def take(self, reply: dict[str, str]) -> dict[str, Tensor]:
        """Read the file that vLLM's reply names, and delete it."""
        file = self.folder / Path(reply["hidden_states_path"]).name
        lock = file.with_name(f"{file.name}.lock")
        with lock.open() as held:
            fcntl.flock(held, fcntl.LOCK_SH)  # vLLM holds it until the file is written.
            states = load(file.read_bytes())["hidden_states"]
        file.unlink()
        lock.unlink()
        taps = states[:, [self._layers.index(tap) for tap in self.taps]]
        return {"taps": taps, "final": self.norm(states[:, -1].float()).to(states.dtype)}

    @cached_property
    def norm(self) -> nn.Module:
        """The target's last, which vLLM's states have not been through."""
        with torch.device("meta"):
            model: Any = AutoModelForCausalLM.from_config(self.deployment.config)
        norm: nn.Module = model.get_decoder().norm
        name = next(name for name, weight in model.named_parameters() if weight is norm.weight)
        if not Path(folder := self.deployment.target).is_dir():
            folder = snapshot_download(folder, allow_patterns=["model*.safetensors"])
        for path in Path(folder).glob("model*.safetensors"):
            with safe_open(path, "pt") as file:
                if name in file.keys():  # noqa: SIM118
                    norm.weight = nn.Parameter(file.get_tensor(name).float())
                    return norm
        raise InputError(f"{folder} has no {name}.")

    def following(self, weights: Any) -> Any:
        """Pass a refit's stream on, and take the new norm from it."""
        for name, tensor in weights:
            if name.endswith("model.norm.weight"):
                self.norm.weight = nn.Parameter(tensor.detach().to("cpu", torch.float32, copy=True))
            yield name, tensor


def check_states(decoding: Decoding, extraction: Extraction | None) -> None:
    if decoding.keep_states is not None and decoding.keep_states != getattr(
        extraction, "taps", None
    ):
        raise InputError(
            f"For keep_states, start vLLM with an Extraction of {decoding.keep_states}."
        )
