"""Training a draft beside a policy, in one backward pass, with a token count of its own.

The trainer divides every gradient by the policy's count P. The draft's count D is known only after
the last microbatch on every rank, so its gradients are then multiplied by P / D. The names are
NeMo RL's. A payload's weights are read on the host, so keep them there.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from paceline.seqpack import ObjectiveResult

DRAFT_STEP_PAYLOAD_KEY = "_draft_step_payload"
DRAFT_METRIC_PREFIX = "draft_"  # Such metrics are sums over the draft's tokens.
DRAFT_LOSS_METRIC_KEY = f"{DRAFT_METRIC_PREFIX}loss"
_GROUP = "draft"


@dataclass(frozen=True)
class DraftLossStats:
    """A loss before its division, in bins."""

    numerators: Tensor
    counts: Tensor
    weights: Tensor

    def __post_init__(self) -> None:
        shapes = [list(part.shape) for part in (self.numerators, self.counts, self.weights)]
        if len(shapes[0]) != 1 or shapes != shapes[:1] * 3:
            raise ValueError(f"Expected 1-D numerators, counts and weights alike, not {shapes}.")

    def normalized(self, *, normalization_counts: Tensor) -> Tensor:
        """This rank's share of the mean loss, given the counts summed over all ranks."""
        if normalization_counts.shape != self.counts.shape:
            raise ValueError(
                f"Expected {len(self.counts)} counts, not {list(normalization_counts.shape)}."
            )
        weights = self.weights.to(self.numerators.device, torch.float32, non_blocking=True)
        total = (weights * normalization_counts.detach().to(weights)).sum()
        return (weights * self.numerators).sum() / (total + 1e-8)


@dataclass(frozen=True)
class DraftStepPayload:
    """One microbatch's statistics, detached, to travel among its metrics."""

    stats: DraftLossStats


class DraftStepState:
    """Adds up one optimizer step's payloads. Make a new one for each step."""

    def __init__(self) -> None:
        self._totals: tuple[Tensor, Tensor] | None = None
        self._scale: Tensor | None = None

    @staticmethod
    def metric_payload(stats: DraftLossStats) -> DraftStepPayload:
        parts = (stats.numerators, stats.counts, stats.weights)
        return DraftStepPayload(DraftLossStats(*(part.detach().clone() for part in parts)))

    @property
    def active(self) -> bool:
        return self._totals is not None

    @property
    def local_numerators(self) -> Tensor:
        return self._local()[0]

    @property
    def local_counts(self) -> Tensor:
        return self._local()[1]

    def accumulate(self, payload: DraftStepPayload) -> None:
        stats = payload.stats
        if (weights := stats.weights.tolist()) != [1]:
            raise ValueError(f"A step takes payloads of one bin with weight 1, not {weights}.")
        numerators, counts = self._totals or (0, 0)
        # Not in half precision, which loses count.
        added = stats.numerators.detach().float(), stats.counts.detach().float()
        self._totals, self._scale = (numerators + added[0], counts + added[1]), None

    def counts_for_reduction(self, reference: Tensor) -> Tensor:
        """The count, to append to `reference` for its all-reduce. Empty before any payload."""
        return self.local_counts.to(reference, copy=True) if self.active else reference.new_empty(0)

    def set_global_counts(self, counts: Tensor) -> None:
        """Take back what `counts_for_reduction` gave, summed over the data-parallel ranks."""
        if counts.shape != (int(self.active),):
            raise ValueError(f"Expected {int(self.active)} counts, not {list(counts.shape)}.")
        total = counts.detach().float().sum()
        self._scale = torch.where(total > 0, 1 / total, 0)

    def normalize_metric(self, value: Any) -> Any:
        """A sum over this rank's draft tokens, divided by the global count. 0 if that is 0."""
        scale = self._global_scale()
        if isinstance(value, Tensor):
            return value.detach() * scale.to(value.device)
        return value * scale.item()

    def correct_main_grads(
        self, parameters: Iterable[Any], *, policy_normalization_count: Tensor
    ) -> None:
        """Turn the draft's gradients, which were divided by the given count, into their mean.

        Where the policy has no tokens, divide by 1 and pass 1, so that the draft still learns.
        """
        tagged = filter(is_draft_parameter, parameters) if self.active else ()
        gradients = [p.main_grad if hasattr(p, "main_grad") else p.grad for p in tagged]
        for gradient in (gradient for gradient in gradients if gradient is not None):
            factor = policy_normalization_count.detach().sum() * self._global_scale()
            gradient.mul_(factor.to(gradient.device))

    def _local(self) -> tuple[Tensor, Tensor]:
        if self._totals is None:
            raise RuntimeError("This step has had no draft payload.")
        return self._totals

    def _global_scale(self) -> Tensor:
        if self._scale is None:
            raise RuntimeError("Call set_global_counts after the step's last payload.")
        return self._scale


def tag_draft_parameters(parameters: Iterable[Any]) -> None:
    """Mark parameters as the draft's, under the attribute that Megatron clips by."""
    for parameter in parameters:
        parameter.grad_norm_group = _GROUP


def is_draft_parameter(parameter: Any) -> bool:
    return getattr(parameter, "grad_norm_group", None) == _GROUP


def with_draft(policy: ObjectiveResult, draft: ObjectiveResult) -> ObjectiveResult:
    """One result for both losses. The draft must have read the policy's states detached."""
    stats = DraftLossStats(draft.sum_loss[None], draft.count[None], torch.ones(1, device="cpu"))
    metrics = {DRAFT_METRIC_PREFIX + name: value for name, value in draft.metrics.items()}
    metrics[DRAFT_LOSS_METRIC_KEY] = draft.sum_loss.detach()
    metrics[DRAFT_STEP_PAYLOAD_KEY] = DraftStepState.metric_payload(stats)
    return ObjectiveResult(policy.sum_loss + draft.sum_loss, policy.count, policy.metrics | metrics)
