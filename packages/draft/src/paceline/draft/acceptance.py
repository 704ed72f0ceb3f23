"""A draft's acceptance length on answers that are already written, with no engine."""

from collections.abc import Iterable

import torch
from torch import Tensor

from paceline.draft.model import Draft
from paceline.draft.objective import DraftObjective
from paceline.seqpack import PackedBatch

_HEAD_ROWS = 256


@torch.no_grad()
def acceptance_length(
    draft: Draft, objective: DraftObjective, batches: Iterable[PackedBatch], guesses: int
) -> float:
    """Mean tokens a pass, its own included, for a target that writes these batches' answers."""
    tokens = passes = 0
    for batch in batches:
        runs, scored, start = right_guesses(draft, objective, batch, guesses), batch.scored, 0
        lengths, goes_on = runs.tolist(), (scored.roll(-1) == scored + 1).tolist()
        while start < len(lengths):
            if goes_on[start]:
                tokens, passes = tokens + lengths[start] + 1, passes + 1
            start += lengths[start] + 1
    return tokens / passes if passes else 1.0


@torch.no_grad()
def right_guesses(
    draft: Draft, objective: DraftObjective, batch: PackedBatch, guesses: int
) -> Tensor:
    """How many guesses in a row are right, for a draft from each scored token."""
    states, depth, reached = objective.unroll(draft, batch, guesses)
    inputs, head = draft.readout(states, batch.targets)
    top = torch.cat([(rows @ head.T).argmax(-1) for rows in inputs.split(_HEAD_ROWS, 1)], 1)
    follows = batch.scored.roll(-1) == batch.scored + 1
    right = reached & follows & (draft.vocabulary[top] == batch.targets.roll(-1))
    starts = torch.arange(len(follows), device=depth.device) - depth
    table = torch.zeros(guesses, len(follows), dtype=torch.long, device=depth.device)
    table[depth[right], starts[right]] = 1
    return table.cumprod(0).sum(0)
