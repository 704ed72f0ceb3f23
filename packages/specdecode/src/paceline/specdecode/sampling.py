"""Sampling with one random number for each token of an answer.

A token then depends on its place and on the logits alone, however many passes led to it. Checking a
guess against it is rejection sampling, for a draft that puts all its mass on that guess.
"""

from random import Random

import torch
from torch import Tensor

from paceline.specdecode.completion import Decoding

_LIKELY = 256  # tokens that nearly always hold top-p's mass, which spares sorting the rest


class Draws:
    def __init__(self, seed: int | None) -> None:
        self._source, self._drawn = Random(seed), list[float]()

    def at(self, start: int, count: int) -> list[float]:
        self._drawn += [self._source.random() for _ in range(start + count - len(self._drawn))]
        return self._drawn[start : start + count]


def sample(logits: Tensor, draws: list[list[float]], decoding: Decoding) -> Tensor:
    """Invert each row's cumulative distribution at its draw."""
    shifted = logits - logits.amax(-1, keepdim=True)
    chances = shifted.div_(max(decoding.temperature, 1e-30)).softmax(-1)
    if decoding.top_k or decoding.top_p < 1:
        chances.masked_fill_(chances < _least_kept(chances, decoding.top_k, decoding.top_p), 0)
    sums = chances.cumsum(-1, dtype=torch.float64)
    points = sums.new_tensor(draws)[..., None] * sums[..., -1:]
    return torch.searchsorted(sums, points, right=True)[..., 0].clamp_(max=sums.shape[-1] - 1)


def _least_kept(chances: Tensor, top_k: int, top_p: float) -> Tensor:
    """As in vLLM and transformers, top-p applies to what top-k leaves."""
    size = chances.shape[-1]
    top = chances.topk(min(top_k or _LIKELY, size)).values
    if not top_k and top.sum(-1).min() < top_p:
        top = chances.sort(descending=True).values
    sums = top.cumsum(-1)
    mass = top_p * sums[..., -1:] if top_k else top_p
    return top.gather(-1, (sums < mass).sum(-1, keepdim=True).clamp_(max=top.shape[-1] - 1))
