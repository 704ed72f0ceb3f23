"""The objective of DFlash and DSpark: blocks laid end to end over each answer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from paceline.draft.attention import DraftAttention
from paceline.draft.dflash import DFlash
from paceline.draft.objective import DraftObjective, Guesses
from paceline.seqpack import PackedBatch


@dataclass(frozen=True, kw_only=True)
class BlockObjective(DraftObjective):
    """Blocks tile the scored tokens `tilings` times, each time shifted by another amount.

    The shifts come from torch's generator, as dropout's masks do, and are the same for every
    sequence of a batch.
    """

    decay: float = math.exp(-1 / 4)  # DFlash's gamma of 4
    tilings: int = 2

    def weight_per_token(self, draft: DFlash) -> float:
        size = draft.config.guesses
        return min(self.tilings, size) * sum(self.decay**slot for slot in range(size)) / size

    def unroll(self, draft: DFlash, batch: PackedBatch, guesses: int | None = None) -> Guesses:
        config, device = draft.config, batch.scored.device
        size = guesses or config.guesses
        shifts = torch.arange(size) if guesses else torch.randperm(size)[: self.tilings]
        tiling = _tile(batch.scored_lengths, size, shifts)
        starts, depth, block = (x.to(device, non_blocking=True) for x in tiling[:3])

        anchors = batch.scored[starts]
        tokens = draft.blocks(batch.input_ids[anchors], size)
        positions = batch.position_ids[anchors, None] + torch.arange(tokens.shape[1], device=device)
        context = draft.context(batch.features["taps"], batch.position_ids)
        attention = DraftAttention(batch, anchors - 1, tiling.counts)

        def attend(layer: int, *rows: Tensor) -> Tensor:
            q, k, v = (x.unflatten(0, tokens.shape) for x in rows)
            window, causal = config.windows[layer], config.is_causal(layer)
            return attention(q, context[layer], (k, v), window, causal).flatten(0, 1)

        states = draft(draft.embed(tokens.flatten(), self.embedding), positions.flatten(), attend)
        slots = (block + 1) * tokens.shape[1] - size + depth
        states = states.index_select(0, slots.flatten()).unflatten(0, slots.shape)
        return Guesses(states, depth, anchors[block] + depth == batch.scored)


class _Tiling(NamedTuple):
    starts: Tensor  # [blocks]: each anchor's place among the scored tokens, in order
    depth: Tensor  # [shifts, scored]: how far each token is from its block's anchor
    block: Tensor  # [shifts, scored]
    counts: list[int]  # blocks in each sequence


def _tile(lengths: Sequence[int], size: int, shifts: Tensor) -> _Tiling:
    """Worked out on the host. A sequence's first block is cut short by the shift.

    >>> tiling = _tile([5, 2], 3, torch.tensor([1]))
    >>> tiling.starts.tolist(), tiling.depth.tolist(), tiling.counts
    ([0, 1, 4, 5, 6], [[0, 0, 1, 2, 0, 0, 0]], [3, 2])
    """
    local = torch.cat([torch.arange(length) for length in lengths])
    depth = ((local - shifts[:, None]) % size).minimum(local)
    starts, block = (torch.arange(len(local)) - depth).unique(return_inverse=True)
    ends = torch.searchsorted(starts, torch.tensor([0, *lengths]).cumsum(0))
    return _Tiling(starts, depth, block, ends.diff().tolist())
