"""EAGLE-3's training objective: several drafting steps, each fed the draft's own output."""

from dataclasses import dataclass

import torch
from torch import Tensor

from paceline.draft.attention import MultiStepAttention
from paceline.draft.eagle3 import Eagle3
from paceline.seqpack import ObjectiveResult, PackedBatch, linear_kl


@dataclass(frozen=True)
class Eagle3Objective:
    """KL from the target's distribution over the draft's vocabulary, at each of `steps` steps.

    A batch carries the target's states for each token: `features["taps"]`, as
    `[tokens, taps, width]`, and `features["final"]`, which its head read.
    """

    embedding: Tensor  # the target's, [vocabulary, width]
    teacher_head: Tensor  # the draft vocabulary's rows of the target's head
    steps: int = 3
    decay: float = 0.8  # the weight of each step, against the one before
    teacher_temperature: float = 0.5  # Below 1, since only the draft's top token is proposed.

    def __call__(self, draft: Eagle3, batch: PackedBatch) -> ObjectiveResult:
        states, reached = self.unroll(draft, batch)
        decay = self.decay ** torch.arange(self.steps, device=states.device)
        loss, agrees = linear_kl(
            states,
            draft.lm_head.weight,
            batch.features["final"][batch.scored].to(self.teacher_head.dtype),
            self.teacher_head,
            reached * (decay / decay.sum())[:, None],
            teacher_temperature=self.teacher_temperature,
        )
        hits = (agrees & reached).sum(1)
        metrics = {f"accuracy_{step + 1}": count for step, count in enumerate(hits)}
        return ObjectiveResult(loss, reached[0].sum(), metrics)

    def unroll(self, draft: Eagle3, batch: PackedBatch) -> tuple[Tensor, Tensor]:
        """Draft from every scored token, and line the results up by the token that they follow.

        Returns `states[step, i]`, the draft's state after reading scored token i at that step, and
        `reached[step, i]`, false where the tokens that lead there are not all scored ones.
        """
        dtype, rows = draft.fc.weight.dtype, batch.scored - 1

        def embed(indices: Tensor) -> Tensor:
            # Rows that read past their sequence's end are never reached, nor seen by one that is.
            return self.embedding[batch.input_ids[indices % len(batch.input_ids)]].to(dtype)

        hidden = draft.combine(batch.features["taps"].to(dtype)).to(dtype)  # Undoes autocast.
        everywhere = torch.arange(len(hidden), device=hidden.device)
        q, k, v = draft.project(embed(everywhere + 1), hidden, batch.position_ids)
        attend = MultiStepAttention(batch, rows, k, v, draft.config.layer.sliding_window)
        hidden = draft.finish(hidden[rows], attend(q[rows], [], []))

        states, keys, values = [hidden], [], []
        for step in range(1, self.steps):
            positions = batch.position_ids[rows] + step
            q, k, v = draft.project(embed(rows + 1 + step), hidden, positions)
            keys.append(k)
            values.append(v)
            hidden = draft.finish(hidden, attend(q, keys, values))
            states.append(hidden.roll(step, 0))
        reached = [rows.roll(step) + step == rows for step in range(self.steps)]
        return torch.stack(states), torch.stack(reached)
