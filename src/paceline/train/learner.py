"""A policy and its draft, trained from one forward pass of the policy."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from paceline.draft import Draft, states_for_both, tag_draft_parameters, with_draft
from paceline.seqpack import Head, Objective, ObjectiveResult, PackedBatch, scoring_states

PolicyLoss = Callable[[Tensor, Head, PackedBatch], ObjectiveResult]  # from the scoring states


class Learner(nn.Module):
    def __init__(self, policy: nn.Module, draft: Draft | None = None) -> None:
        super().__init__()
        self.policy: Any = policy
        self.draft = draft
        tag_draft_parameters(draft.parameters() if draft else ())


@dataclass(frozen=True)
class LearnerObjective:
    loss: PolicyLoss
    # Made for each batch, since it holds a copy of rows of the policy's head.
    draft_objective: Callable[[], Objective[Any]] | None = None

    def __call__(self, model: Learner, batch: PackedBatch) -> ObjectiveResult:
        policy, draft, head = model.policy, model.draft, Head.of(model.policy)
        if not (draft and self.draft_objective):
            return self.loss(scoring_states(policy, batch), head, batch)
        final, tapped = states_for_both(policy, batch, draft.config.taps)
        own = self.loss(final[batch.scored - 1], head, batch)
        return with_draft(own, self.draft_objective()(draft, tapped))
