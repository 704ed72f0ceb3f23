"""Losses over a linear head that never hold the logits of more than a chunk of rows.

Each takes a `Head`, or its weight alone. The summed losses work out their gradients while a
chunk's logits are at hand, so no product is made twice.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from paceline.seqpack.losses.chunks import Gradients, chunk_size, computing, logit_chunks
from paceline.seqpack.losses.head import Head

LOG_FLOOR = -50  # Keeps out subnormal probabilities, which slow a CPU's products many times.


def linear_cross_entropy(
    hidden: Tensor,
    head: Head | Tensor,
    targets: Tensor,
    row_weights: Tensor | None = None,
    *,
    chunk_rows: int | None = None,
) -> Tensor:
    """Sum the cross-entropy of `targets[rows]` given `hidden[rows, width]`.

    Pass the scored rows alone: there is no index to ignore. `row_weights` multiplies each term.
    """
    gradients = Gradients(hidden, _as_head(head))
    weights = hidden.new_ones(targets.shape) if row_weights is None else row_weights.detach()
    log_probs = _token_log_probs(hidden, targets, chunk_rows, gradients, -weights)
    return gradients.attach(-(log_probs * weights).sum())


def linear_log_probs(
    hidden: Tensor, head: Head | Tensor, targets: Tensor, *, chunk_rows: int | None = None
) -> Tensor:
    """The log-probability of each of `targets[rows]`. The backward pass makes the logits again."""
    head = _as_head(head)
    return _LogProbs.apply(hidden, head.weight, head.bias, head, targets, chunk_rows)


def linear_kl(
    hidden: Tensor,
    head: Head | Tensor,
    teacher_hidden: Tensor,
    teacher_head: Head | Tensor,
    row_weights: Tensor | None = None,
    *,
    teacher_temperature: float = 1.0,
    chunk_rows: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Sum KL(teacher || student) over rows.

    `hidden` is `[..., rows, width]`: its leading dimensions are students that share one teacher,
    `teacher_hidden[rows, width]`. `row_weights[..., rows]` multiplies each term. The teacher gets
    no gradient. Also returns, as `[..., rows]`, whether both sides have the same top token.
    """

    def kl(log_p: Tensor, log_q: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        agrees = log_q.max(-1).indices == log_p.max(-1).indices
        p = log_p.clamp(min=LOG_FLOOR).exp_()
        terms = (log_p - log_q).mul_(p).sum(-1)
        return terms, log_q.clamp_(min=LOG_FLOOR).exp_().sub_(p), agrees

    loss, agrees = linear_divergence(
        kl, hidden, head, teacher_hidden, teacher_head, row_weights, teacher_temperature, chunk_rows
    )
    return loss, agrees.bool()


def linear_divergence(
    divergence: Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Tensor]],
    hidden: Tensor,
    head: Head | Tensor,
    teacher_hidden: Tensor,
    teacher_head: Head | Tensor,
    row_weights: Tensor | None = None,
    teacher_temperature: float = 1.0,
    chunk_rows: int | None = None,
) -> tuple[Tensor, Tensor]:
    """`linear_kl` for a loss of your own.

    `divergence` gets a chunk's log-probabilities, the teacher's and then the students', and may
    overwrite them. It returns each row's loss, that loss's gradient by the student's logits, and
    one more figure for each row, which is returned beside the sum.
    """
    gradients, teacher = Gradients(hidden, _as_head(head)), computing(_as_head(teacher_head))
    weights = hidden.new_ones(hidden.shape[:-1]) if row_weights is None else row_weights
    size = chunk_rows or chunk_size(hidden, gradients.head)
    loss = hidden.new_zeros((), dtype=torch.promote_types(hidden.dtype, torch.float32))
    figures = loss.new_empty(hidden.shape[:-1])
    with torch.no_grad():
        for (rows, logits), (_, teacher_logits) in zip(
            logit_chunks(hidden, gradients.head, size),
            logit_chunks(teacher_hidden, teacher, size),
            strict=True,
        ):
            slope = gradients.slope(logits)
            log_p = _log_softmax_(teacher_logits.div_(teacher_temperature))
            terms, by_logit, figures[..., rows] = divergence(log_p, _log_softmax_(logits))
            loss += (terms * weights[..., rows]).sum()
            if gradients.wanted:
                gradients.add(rows, by_logit, weights[..., rows], slope)
    return gradients.attach(loss), figures


def _as_head(head: Head | Tensor) -> Head:
    return head if isinstance(head, Head) else Head(head)


def _log_softmax_(logits: Tensor) -> Tensor:
    return torch.log_softmax(logits, -1, out=logits)


@torch.no_grad()
def _token_log_probs(
    hidden: Tensor, targets: Tensor, size: int | None, gradients: Gradients, upstream: Tensor
) -> Tensor:
    """Also adds to `gradients` those of the log-probabilities times `upstream`."""
    if hidden.ndim != 2 or targets.shape != hidden.shape[:1]:
        raise ValueError(
            f"Expected states [rows, width] and targets [rows], "
            f"but got {list(hidden.shape)} and {list(targets.shape)}."
        )
    result = hidden.new_empty(targets.shape, dtype=torch.promote_types(hidden.dtype, torch.float32))
    size = size or chunk_size(hidden, gradients.head)
    for rows, logits in logit_chunks(hidden, gradients.head, size):
        slope, chosen = gradients.slope(logits), targets[rows, None]
        picked = _log_softmax_(logits).gather(1, chosen)
        result[rows] = picked[:, 0]
        if gradients.wanted:
            by_logit = logits.clamp_(min=LOG_FLOOR).exp_().scatter_(1, chosen, picked.expm1())
            gradients.add(rows, by_logit, -upstream[rows], slope)
    return result


class _LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        head: Head,
        targets: Tensor,
        size: int | None,
    ) -> Tensor:
        gradients = Gradients(hidden, head)
        ctx.save_for_backward(hidden, weight, bias, targets)
        ctx.settings = head.scale, head.softcap, gradients.head.weight.dtype, size
        return _token_log_probs(hidden, targets, size, gradients, targets)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, weight, bias, targets), (scale, softcap, dtype, size) = (
            ctx.saved_tensors,
            ctx.settings,
        )
        head = Head(weight.to(dtype), bias, scale, softcap)
        gradients = Gradients(hidden, head, ctx.needs_input_grad[:3])
        _token_log_probs(hidden, targets, size, gradients, upstream)
        return *gradients.sums, None, None, None
