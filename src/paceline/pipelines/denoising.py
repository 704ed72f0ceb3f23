"""Answering prompts with a diffusion checkpoint."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from paceline.diffusion import sample
from paceline.pipelines.machine import available_device
from paceline.pipelines.source import DIFFUSION_GEMMA, DiffusionSource
from paceline.seqpack import InputError, Prompt
from paceline.specdecode import compute_dtype


def diffusion_checkpoint(folder: str | Path) -> Path | None:
    """`folder`, or the model that `train` wrote in it, if that is a DiffusionGemma."""
    for model in (Path(folder), Path(folder, "model")):
        with suppress(OSError, ValueError, LookupError, TypeError):
            if json.loads((model / "config.json").read_bytes())["model_type"] == DIFFUSION_GEMMA:
                return model
    return None


def denoised(
    source: DiffusionSource,
    prompts: Sequence[Prompt],
    max_new_tokens: int,
    batch_size: int,
    seed: int | None,
    on_canvas: Callable[[str, str], object] | None = None,
) -> Iterator[tuple[str, list[int]]]:
    """Yield each answer's text and tokens. `on_canvas` watches the first answer of each batch."""
    if min(max_new_tokens, batch_size) < 1:
        raise InputError("max_new_tokens and batch_size must be at least 1.")
    tokens, device = [source.encode(prompt) for prompt in prompts], available_device()
    source.check_prompts(tokens)
    model: Any = source.unquantized().load(compute_dtype(device))
    model.to(device)
    own = model.generation_config.eos_token_id
    stops = {*(own if isinstance(own, list) else [own]), source.tokenizer.eos_token_id} - {None}

    def text(ids: list[int]) -> str:
        return str(source.tokenizer.decode(ids, skip_special_tokens=True))

    def watch(finished: list[int], guess: list[int]) -> None:
        if on_canvas:
            on_canvas(text(finished), text(guess))

    torch.seed() if seed is None else torch.manual_seed(seed % 2**63)
    for start in range(0, len(tokens), batch_size):
        batch = tokens[start : start + batch_size]
        answers = sample(
            model, batch, stop_tokens=stops, max_new_tokens=max_new_tokens, watch=watch
        )
        yield from ((text(answer), answer) for answer in answers)
