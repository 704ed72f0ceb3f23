"""Noise: corrupting a canvas, and the seeds that make it repeatable."""

import hashlib
from typing import Literal, get_args

import torch
from torch import Tensor

from paceline.seqpack import InputError

Phase = Literal["train", "eval"]
NOISE_MIN, NOISE_MAX = 1e-3, 1.0 - 1e-3


def corrupt_canvas(
    x0: Tensor,
    canvas_mask: Tensor,
    *,
    vocab_size: int,
    noise_min: float = NOISE_MIN,
    noise_max: float = NOISE_MAX,
    generator: torch.Generator | None = None,
) -> tuple[Tensor, Tensor]:
    """Draw a time t for each row of `x0[B, L]`, and corrupt the row at that rate.

    Returns `xt[B, L]` and `t[B]`. Tokens outside `canvas_mask` stay clean.
    """
    check_noise_range(noise_min, noise_max)
    t = x0.new_empty(len(x0), dtype=torch.float32)
    t.uniform_(noise_min, noise_max, generator=generator)
    return corrupt_at(t, x0, canvas_mask, vocab_size, generator), t


def corrupt_at(
    t: Tensor, x0: Tensor, mask: Tensor, vocab_size: int, generator: torch.Generator | None
) -> Tensor:
    """Each token becomes, with its row's probability `t`, a uniform draw from the vocabulary."""
    u = torch.rand(x0.shape, device=x0.device, generator=generator)
    random_ids = torch.randint(vocab_size, x0.shape, device=x0.device, generator=generator)
    return random_ids.where((u < t[:, None]) & mask.to(x0.device, torch.bool), x0)


def check_noise_range(noise_min: float, noise_max: float) -> None:
    if not 0 <= noise_min <= noise_max <= 1:
        raise InputError(
            f"noise_min is {noise_min} and noise_max is {noise_max}, "
            "but they must satisfy 0 <= noise_min <= noise_max <= 1."
        )


def noise_seed(*, seed: int, mode: str, step: int, microbatch: int, dp_rank: int) -> int:
    """A seed in [0, 2**63) for one microbatch of one data-parallel rank.

    >>> noise_seed(seed=0, mode="train", step=0, microbatch=0, dp_rank=0)
    47565110613876767
    """
    return hashed_seed(mode, seed, step, microbatch, dp_rank)


def hashed_seed(phase: str, *numbers: int) -> int:
    """The same in every process. Unlike a weighted sum, it keeps different keys apart."""
    check_phase(phase)
    key = " ".join([phase, *(str(int(number)) for number in numbers)])
    return int.from_bytes(hashlib.sha256(key.encode()).digest()[:8]) >> 1


def check_phase(phase: str) -> None:
    if phase not in get_args(Phase):
        raise InputError(f"The mode is {phase!r}. Use 'train' or 'eval'.")
