"""One step's gradients and figures, from its microbatches."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from paceline.draft import (
    DRAFT_LOSS_METRIC_KEY,
    DRAFT_METRIC_PREFIX,
    DRAFT_STEP_PAYLOAD_KEY,
    DraftStepState,
    is_draft_parameter,
)
from paceline.seqpack import Objective, PackedBatch

Model = TypeVar("Model", bound=nn.Module)


def mixed_precision(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda")


def backward_step(
    model: Model, objective: Objective[Model], microbatches: Sequence[PackedBatch], max_norm: float
) -> dict[str, Tensor]:
    """Leave the mean loss's clipped gradients on `model`, with no wait for the device.

    Returns `tokens`, `loss`, `grad_norm` and the means of the metrics. A draft that trains beside
    the objective is averaged over its own tokens, and clipped apart.
    """
    model.zero_grad()
    parameters, draft = [p for p in model.parameters() if p.requires_grad], DraftStepState()
    sums: dict[str, Tensor] = {}
    for batch in microbatches:
        with mixed_precision(parameters[0].device):
            result = objective(model, batch)
        result.sum_loss.backward()
        figures: dict[str, Any] = {
            **result.metrics,
            "tokens": result.count,
            "loss": result.sum_loss,
        }
        if payload := figures.pop(DRAFT_STEP_PAYLOAD_KEY, None):
            draft.accumulate(payload)
            figures["loss"] = figures["loss"] - figures[DRAFT_LOSS_METRIC_KEY]
        sums |= {name: sums.get(name, 0) + x.detach().float() for name, x in figures.items()}

    tokens = sums.pop("tokens")
    count = tokens.clamp(min=1)
    torch._foreach_div_([p.grad for p in parameters if p.grad is not None], count)
    means = {name: total / count for name, total in sums.items()}
    if draft.active:
        if not (own := list(filter(is_draft_parameter, parameters))):
            raise ValueError("The objective trains a draft. Call tag_draft_parameters on it.")
        draft.set_global_counts(draft.counts_for_reduction(tokens))
        draft.correct_main_grads(own, policy_normalization_count=count)
        drafts = (name for name in sums if name.startswith(DRAFT_METRIC_PREFIX))
        means |= {name: draft.normalize_metric(sums[name]) for name in drafts}
        means["draft_grad_norm"] = nn.utils.clip_grad_norm_(own, max_norm)
        parameters = [p for p in parameters if not is_draft_parameter(p)]
    norm = nn.utils.clip_grad_norm_(parameters, max_norm).to(tokens.device)
    return means | {"tokens": tokens, "grad_norm": norm}
