"""What a row sees during multi-step training: exactly what it would see while drafting."""

from collections.abc import Sequence

import torch
from torch import Tensor

from paceline.seqpack import PackedBatch


class MultiStepAttention:
    """Each row attends causally to its sequence's first-step keys, and to its own later ones.

    Sequences are taken one by one, so the cost follows the sum of their squared lengths.
    """

    def __init__(
        self, batch: PackedBatch, rows: Tensor, keys: Tensor, values: Tensor, window: int | None
    ) -> None:
        """`rows` has one index for each scored token. `keys` and `values` cover every token."""
        self.counts, self.window = batch.scored_lengths, window or 2**31
        self.keys = keys.transpose(0, 1).split(batch.lengths, 1)  # each [kv heads, length, size]
        self.values = values.transpose(0, 1).split(batch.lengths, 1)
        self.distances = [  # each [rows, 1, length]
            row_at[:, None, None] - key_at
            for row_at, key_at in zip(
                batch.position_ids[rows].split(self.counts),
                batch.position_ids.split(batch.lengths),
                strict=True,
            )
        ]

    def __call__(
        self, q: Tensor, own_keys: Sequence[Tensor], own_values: Sequence[Tensor]
    ) -> Tensor:
        """All are `[rows, heads, size]`. The lists have one entry for each step after the first."""
        size, kv_heads = q.shape[-1], len(self.keys[0])
        q = (q * size**-0.5).unflatten(1, (kv_heads, -1)).transpose(0, 1)  # [kv, rows, group, size]
        own = [(q * k.transpose(0, 1)[:, :, None]).sum(-1, keepdim=True) for k in own_keys]
        own_scores = torch.cat(own, -1) if own else q[..., :0]

        mixed, own_weights = [], []
        queries, extras = q.split(self.counts, 1), own_scores.split(self.counts, 1)
        for query, extra, keys, values, distance in zip(
            queries, extras, self.keys, self.values, self.distances, strict=True
        ):
            visible = (distance >= 0) & (distance + len(own) < self.window)
            mask = torch.where(visible, 0, -torch.inf)
            scores = torch.einsum("hrgd,hld->hrgl", query, keys) + mask
            weights = torch.cat([scores, extra], -1).softmax(-1)
            shared, mine = weights.split([keys.shape[1], len(own)], -1)
            mixed.append(torch.einsum("hrgl,hld->hrgd", shared.to(values.dtype), values))
            own_weights.append(mine)

        out = torch.cat(mixed, 1)
        for weight, v in zip(torch.cat(own_weights, 1).unbind(-1), own_values, strict=True):
            out = out + weight[..., None] * v.transpose(0, 1)[:, :, None]
        return out.transpose(0, 1).flatten(1, 2)
