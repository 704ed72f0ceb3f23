"""The two uses of logits, a chunk of rows at a time: the loss, and self-conditioning."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from paceline.seqpack import LOG_FLOOR, Head
from paceline.seqpack.losses.chunks import Gradients, chunk_size, computing, logit_chunks


def boosted_cross_entropy(
    hidden: Tensor,
    head: Head,
    targets: Tensor,
    weights: Tensor,
    observed: Tensor,
    boosts: Tensor,
) -> tuple[Tensor, Tensor]:
    """The weighted sum of the rows' cross-entropies, and each row's own, which has no gradient.

    `boosts[rows]` is first added to the logits of the tokens `observed[rows]`.
    """
    gradients, terms = Gradients(hidden, head), torch.empty_like(weights)
    with torch.no_grad():
        for rows, logits in logit_chunks(hidden, gradients.head, _chunk_rows(hidden, head)):
            slope, chosen = gradients.slope(logits), targets[rows, None]
            logits.scatter_add_(1, observed[rows, None], boosts[rows, None].to(logits.dtype))
            picked = torch.log_softmax(logits, 1, out=logits).gather(1, chosen)
            terms[rows] = -picked[:, 0]
            if gradients.wanted:
                by_logit = _probabilities_(logits).scatter_(1, chosen, picked.expm1())
                gradients.add(rows, by_logit, weights[rows], slope)
            del slope  # or it would live beside the next
    return gradients.attach((terms * weights).sum()), terms


def expected_embeddings(hidden: Tensor, head: Head) -> Tensor:
    """softmax(logits) @ weight * sqrt(width), for a head that is tied to the embedding.

    The probabilities are constants. The weight's gradient makes them again, and none is stored.
    """
    return _Expected.apply(head.weight, hidden.detach(), head) * hidden.shape[1] ** 0.5


class _Expected(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, hidden: Tensor, head: Head) -> Tensor:
        cast = computing(head)
        ctx.save_for_backward(weight, hidden)
        ctx.softcap, ctx.dtype = head.softcap, cast.weight.dtype
        parts = [p.to(ctx.dtype) @ cast.weight for _, p in _probability_chunks(hidden, cast)]
        return torch.cat(parts)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        weight, hidden = ctx.saved_tensors
        head = Head(weight.to(ctx.dtype), softcap=ctx.softcap)
        # It is the product that a head's weight gets, with `upstream` in place of the states.
        gradients = Gradients(upstream, replace(head, softcap=None), (False, True, False))
        for rows, p in _probability_chunks(hidden, head):
            gradients.add(rows, p, p.new_ones(len(p)), None)
        return gradients.sums[1], None, None


def _chunk_rows(hidden: Tensor, head: Head) -> int:
    """Large chunks pay only for a trained head, whose whole gradient is updated after each."""
    rows = chunk_size(hidden, head)
    return rows if head.weight.requires_grad else min(rows, max(2**26 // len(head.weight), 1))


def _probability_chunks(hidden: Tensor, head: Head) -> Iterator[tuple[slice, Tensor]]:
    for rows, logits in logit_chunks(hidden, head, _chunk_rows(hidden, head)):
        yield rows, _probabilities_(torch.log_softmax(logits, 1, out=logits))


def _probabilities_(log_probs: Tensor) -> Tensor:
    return log_probs.clamp_(min=LOG_FLOOR).exp_()
