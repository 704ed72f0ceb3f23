"""What every method's objective does: score its guesses against the target's distribution."""

from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from paceline.draft.losses import Loss, divergence
from paceline.draft.model import Draft
from paceline.seqpack import Head, ObjectiveResult, PackedBatch, linear_divergence


class Guesses(NamedTuple):
    """Several guesses at the token after each scored one, so one teacher's row serves them all."""

    states: Tensor  # [copies, scored, width], what the head reads
    depth: Tensor  # [copies, scored]: 0 for a draft's first guess, 1 for its second...
    reached: Tensor  # [copies, scored]: false where the draft would have left the scored tokens


@dataclass(frozen=True)
class DraftObjective(ABC):
    """A batch carries the target's states for each token.

    They are `features["taps"]`, as `[tokens, taps, width]`, and `features["final"]`, which its head
    read. The count is of scored tokens. The metric `alpha` is the acceptance rate over all guesses.
    """

    embedding: Tensor  # the target's, [vocabulary, width]
    teacher: Head  # the target's head, cut to the draft's vocabulary
    _: KW_ONLY
    loss: Loss = "kl"
    decay: float = 0.8  # the weight of each guess, against the one before
    teacher_temperature: float = 0.7  # Below 1, since only the draft's top token is proposed.

    @abstractmethod
    def unroll(self, draft: Any, batch: PackedBatch, guesses: int | None = None) -> Guesses:
        """Draft from the scored tokens: as in training, or `guesses` far from every one."""

    @abstractmethod
    def weight_per_token(self, draft: Any) -> float:
        """What the weights of a token's guesses add up to, on average."""

    def __call__(self, draft: Draft, batch: PackedBatch) -> ObjectiveResult:
        states, depth, reached = self.unroll(draft, batch)
        weights = reached * self.decay**depth / self.weight_per_token(draft)
        inputs, head = draft.readout(states, batch.targets)
        loss, alpha = linear_divergence(
            partial(divergence, self.loss),
            inputs,
            head,
            batch.features["final"][batch.scored],
            self.teacher,
            weights,
            self.teacher_temperature,
        )
        if hasattr(draft, "confidence_head"):
            logits = draft.confidence(inputs).float()  # type: ignore[operator]
            errors = F.binary_cross_entropy_with_logits(logits, alpha, reduction="none")
            loss = loss + (errors * weights).sum()
        count = torch.ones_like(batch.scored).sum()
        return ObjectiveResult(loss, count, {"alpha": (alpha * weights).sum()})
