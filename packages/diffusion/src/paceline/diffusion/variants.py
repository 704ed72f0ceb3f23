"""The four losses. They differ in a canvas's weight, and in a boost to its noisy token's logit."""

from typing import Literal, get_args

import torch
from torch import Tensor

from paceline.seqpack import InputError

Variant = Literal["base-sft", "reweighted-ce", "loo-ce", "reweighted-loo-ce", "loo-reweighted-ce"]
_TINY = 1e-12  # Keeps t = 0 and t = 1 finite.


def check_variant(variant: str) -> None:
    if variant not in get_args(Variant):
        raise InputError(f"The variant is {variant!r}. Use one of: {', '.join(get_args(Variant))}.")


def time_weight(variant: str, t: Tensor, clip: float | None) -> Tensor:
    """1, or 1 / (1 - t) for a reweighted variant, and at most `clip`."""
    weight = 1 / (1 - t).clamp(min=_TINY) if "reweighted" in variant else torch.ones_like(t)
    return weight if clip is None else weight.clamp(max=clip)


def observed_boost(variant: str, t: Tensor, vocab_size: int) -> Tensor | None:
    """ln(1 + K(1 - t) / t), for the variants whose model predicts a token from all the others.

    Adding it to the logit of the token that is there turns that prediction into a denoiser's.
    """
    if "loo" not in variant:
        return None
    return torch.log1p(vocab_size * (1 - t) / t.clamp(min=_TINY))
