"""Losses over a linear head that never hold the logits of more than a chunk of rows."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

_CHUNK_LOGITS = {"cpu": 2**22, "cuda": 2**27}


class _KnownGradients(torch.autograd.Function):
    """Attaches to a loss the gradients that were worked out while its logits were at hand."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients)
        return loss.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(upstream * gradient for gradient in ctx.saved_tensors)


def linear_kl(
    hidden: Tensor,
    weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    row_weights: Tensor | None = None,
    *,
    teacher_temperature: float = 1.0,
    chunk_rows: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Sum KL(teacher || student) over rows, where each side's logits are `hidden @ weight.T`.

    `hidden` is `[..., rows, width]`: its leading dimensions are students that share one teacher,
    `teacher_hidden[rows, width]`. `row_weights[..., rows]` multiplies each term. The teacher gets
    no gradient. Also returns, as `[..., rows]`, whether both sides have the same top token.
    """
    if row_weights is None:
        row_weights = hidden.new_ones(hidden.shape[:-1])
    logits_a_row = len(weight) * hidden.shape[:-2].numel()
    chunk_rows = chunk_rows or max(_CHUNK_LOGITS.get(hidden.device.type, 2**22) // logits_a_row, 64)
    inputs = {"hidden": hidden, "weight": weight} if torch.is_grad_enabled() else {}
    gradients = {name: torch.zeros_like(x) for name, x in inputs.items() if x.requires_grad}
    loss = hidden.new_zeros((), dtype=torch.float32)
    agrees = hidden.new_empty(hidden.shape[:-1], dtype=torch.bool)

    with torch.no_grad():
        for start in range(0, hidden.shape[-2], chunk_rows):
            rows = slice(start, start + chunk_rows)
            states, scale = hidden[..., rows, :].contiguous(), row_weights[..., rows]
            teacher_logits = (teacher_hidden[rows] @ teacher_weight.T).float()
            log_p = (teacher_logits / teacher_temperature).log_softmax(-1)
            log_q = (states @ weight.T).float().log_softmax(-1)
            agrees[..., rows] = log_q.max(-1).indices == log_p.max(-1).indices
            p = _probabilities(log_p)
            loss += ((log_p - log_q).mul_(p).sum(-1) * scale).sum()
            if gradients:
                by_logit = _probabilities(log_q).sub_(p).mul_(scale[..., None])
                if "hidden" in gradients:
                    gradients["hidden"][..., rows, :] = by_logit.to(weight.dtype) @ weight
                if "weight" in gradients:
                    by_row = by_logit.flatten(0, -2).to(states.dtype)
                    gradients["weight"] += by_row.T @ states.flatten(0, -2)
    if gradients:
        loss = _KnownGradients.apply(loss, [*gradients.values()], *map(inputs.get, gradients))
    return loss, agrees


def _probabilities(log_probabilities: Tensor) -> Tensor:
    # The floor keeps out subnormal numbers, which make a CPU's products many times slower.
    return log_probabilities.clamp(min=-50).exp_()
