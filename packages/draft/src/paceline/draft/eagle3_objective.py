"""EAGLE-3's objective: several drafting steps, each fed the draft's own output."""

from dataclasses import dataclass

import torch
from torch import Tensor

from paceline.draft.attention import DraftAttention
from paceline.draft.eagle3 import Eagle3
from paceline.draft.objective import DraftObjective, Guesses
from paceline.seqpack import PackedBatch


@dataclass(frozen=True, kw_only=True)
class Eagle3Objective(DraftObjective):
    steps: int = 3

    def weight_per_token(self, draft: Eagle3) -> float:
        return sum(self.decay**step for step in range(self.steps))

    def unroll(self, draft: Eagle3, batch: PackedBatch, guesses: int | None = None) -> Guesses:
        rows, steps = batch.scored - 1, guesses or self.steps
        everywhere = torch.arange(len(batch.input_ids), device=rows.device)
        cache = _Cache(draft, batch, everywhere, rows)

        def embed(indices: Tensor) -> Tensor:
            # Rows that read past their sequence's end are never reached, nor seen by one that is.
            return draft.embed(batch.input_ids[indices % len(everywhere)], self.embedding)

        hidden = draft.combine(batch.features["taps"])
        first, hidden = draft(embed(everywhere + 1), hidden, batch.position_ids, cache.fill, rows)
        states = [first]
        for step in range(1, steps):
            positions = batch.position_ids[rows] + step
            later, hidden = draft(embed(rows + 1 + step), hidden, positions, cache.extend)
            states.append(later.roll(step, 0))
        depth = torch.arange(steps, device=rows.device)[:, None].expand(-1, len(rows))
        reached = [rows.roll(step) + step == rows for step in range(steps)]
        return Guesses(torch.stack(states), depth, torch.stack(reached))


class _Cache:
    """A row sees the first step's keys up to itself, and its own keys from later steps."""

    def __init__(self, draft: Eagle3, batch: PackedBatch, everywhere: Tensor, rows: Tensor) -> None:
        self.windows = draft.config.windows
        self.from_all = DraftAttention(batch, everywhere, batch.lengths)
        self.from_scored = DraftAttention(batch, rows, batch.scored_lengths)
        self.context: list[tuple[Tensor, Tensor]] = []
        self.own: dict[int, tuple[Tensor, Tensor]] = {}

    def fill(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        self.context.append((k, v))
        attend = self.from_scored if layer == len(self.windows) - 1 else self.from_all
        return attend(q[:, None], (k, v), None, self.windows[layer])[:, 0]

    def extend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k, v = k[:, None], v[:, None]
        if earlier := self.own.get(layer):
            k, v = torch.cat([earlier[0], k], 1), torch.cat([earlier[1], v], 1)
        self.own[layer] = k, v
        return self.from_scored(q[:, None], self.context[layer], (k, v), self.windows[layer])[:, 0]
