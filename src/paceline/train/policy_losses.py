"""What a policy learns from its own answers: GRPO, or the KL to a teacher.

Each reads these features of a batch, which have one entry a token.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from paceline.quant import TEACHER
from paceline.seqpack import (
    LOG_FLOOR,
    Head,
    ObjectiveResult,
    PackedBatch,
    linear_divergence,
    linear_log_probs,
)

ADVANTAGE = "advantage"
ROLLOUT = "rollout"  # The log-probability under the engine that sampled it,
OLD = "old"  # under the policy before the step's first update,
REFERENCE = "reference"  # and under the policy before training.


def group_advantages(rewards: Tensor) -> Tensor:
    """`rewards[groups, size]`, normalized within each group. Equal rewards give exactly 0.

    >>> group_advantages(torch.tensor([[1.0, 0.0, 2.0], [0.1, 0.1, 0.1]])).round().tolist()
    [[0.0, -1.0, 1.0], [0.0, 0.0, 0.0]]
    """
    rewards = rewards.double() - rewards[:, :1]
    return ((rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-4)).float()


def sampling_log_probs(
    states: Tensor, head: Head, batch: PackedBatch, temperature: float
) -> Tensor:
    """Of the scored tokens, from the states that predict them."""
    cap = head.softcap and head.softcap / temperature
    tempered = replace(head, scale=head.scale / temperature, softcap=cap)
    return linear_log_probs(states, tempered, batch.targets)


def _gap(log_probs: Tensor, batch: PackedBatch) -> dict[str, Tensor]:
    return {"log_prob_gap": (log_probs - batch.features[ROLLOUT][batch.scored]).abs().sum()}


@dataclass(frozen=True)
class Grpo:
    """arXiv 2402.03300, averaged over all tokens as in DAPO (arXiv 2503.14476)."""

    temperature: float = 1.0
    clip: tuple[float, float] = (0.2, 0.2)  # below and above a ratio of 1
    kl: float = 0.0
    importance_cap: float = 2.0

    def __call__(self, states: Tensor, head: Head, batch: PackedBatch) -> ObjectiveResult:
        log_probs = sampling_log_probs(states, head, batch, self.temperature)
        given = {name: x[batch.scored] for name, x in batch.features.items()}
        old, advantages = given.get(OLD, log_probs.detach()), given[ADVANTAGE]
        ratios = (log_probs - old).exp()
        free = ratios * advantages
        held = ratios.clamp(1 - self.clip[0], 1 + self.clip[1]) * advantages
        importance = (old - given[ROLLOUT]).exp().clamp(max=self.importance_cap)
        loss = -(importance * torch.minimum(free, held)).sum()
        metrics = _gap(old, batch) | {"clipped": (held < free).sum()}
        if self.kl:
            towards = given[REFERENCE] - log_probs
            # Without the ratio, its gradient would be that of the opposite KL.
            metrics["kl"] = (ratios * (towards.expm1() - towards)).sum()
            loss = loss + self.kl * metrics["kl"]
        return ObjectiveResult(loss, batch.scored.new_full((), len(batch.scored)), metrics)


@dataclass(frozen=True)
class ReverseKl:
    """KL(policy || teacher) over the whole vocabulary. `TEACHER` holds its final states."""

    teacher: Head
    temperature: float = 1.0  # of the rollouts, which only the gap depends on

    def __call__(self, states: Tensor, head: Head, batch: PackedBatch) -> ObjectiveResult:
        def divergence(log_p: Tensor, log_q: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            excess, q = log_q - log_p, log_q.clamp_(min=LOG_FLOOR).exp_()
            terms = (q * excess).sum(-1)
            return terms, excess.sub_(terms[..., None]).mul_(q), terms

        theirs = batch.features[TEACHER][batch.scored - 1]
        loss, _ = linear_divergence(divergence, states, head, theirs, self.teacher)
        with torch.no_grad():
            metrics = _gap(sampling_log_probs(states, head, batch, self.temperature), batch)
        return ObjectiveResult(loss, batch.scored.new_full((), len(batch.scored)), metrics)
