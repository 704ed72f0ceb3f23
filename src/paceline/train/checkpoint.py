"""What a stopped run needs to go on: its trained weights, its optimizer's state and its step."""

import os
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import nn

from paceline.seqpack import InputError

FORMAT_VERSION = 1


def save_checkpoint(
    path: Path, model: nn.Module, optimizer: torch.optim.Optimizer, step: int
) -> None:
    """Replace `path` in one move, so that a kill or a full disk leaves the last one whole."""
    tensors: dict[str, torch.Tensor] = {}
    for name, parameter in _trained(model).items():
        state = {"value": parameter.detach(), **optimizer.state.get(parameter, {})}
        tensors |= {f"{name}/{key}": value.contiguous() for key, value in state.items()}
    partial = path.with_name(f".{path.name}.partial")
    try:
        save_file(tensors, partial, {"format_version": str(FORMAT_VERSION), "step": str(step)})
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, SafetensorError) as error:
        partial.unlink(missing_ok=True)
        raise InputError(f"Cannot write {path}: {error}") from error


@torch.no_grad()
def load_checkpoint(path: Path, model: nn.Module, optimizer: torch.optim.Optimizer) -> int:
    """Restore `model` and `optimizer`, whose settings stay as they are, and return the step."""
    parameters = _trained(model)
    order = {p: i for i, p in enumerate(p for g in optimizer.param_groups for p in g["params"])}
    states: dict[int, dict[str, torch.Tensor]] = {}
    try:
        with safe_open(path, "pt") as file:
            if int(file.metadata()["format_version"]) > FORMAT_VERSION:
                raise InputError(f"{path} was written by a newer Paceline. Upgrade to open it.")
            for name, parameter in parameters.items():
                parameter.copy_(file.get_tensor(f"{name}/value"))
            for entry in file.keys():  # noqa: SIM118  # It is not a dict.
                name, _, key = entry.rpartition("/")
                if key != "value":
                    state = states.setdefault(order[parameters[name]], {})
                    state[key] = file.get_tensor(entry).clone()
            step = int(file.metadata()["step"])
    except (OSError, SafetensorError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error}). Start again with --overwrite.") from error
    optimizer.load_state_dict(optimizer.state_dict() | {"state": states})
    return step


def _trained(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: p for name, p in model.named_parameters() if p.requires_grad}
