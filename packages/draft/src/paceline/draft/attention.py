"""What a row sees in training: exactly what it would see while drafting."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

from paceline.draft import compiling
from paceline.draft.compiling import compiled_for_training, compiled_on_gpu
from paceline.seqpack import PackedBatch

_HIDDEN = -1e30  # Finite, so that a query with no context in its window gives no NaN.


class DraftAttention:
    """Attention for many drafts in one packed row, at the cost of their own sequences alone.

    Draft i sees its sequence's context up to the row's token `last[i]`, and then its own keys,
    which stand at the positions after that. `counts` has the number of drafts in each sequence.
    """

    def __init__(self, batch: PackedBatch, last: Tensor, counts: Sequence[int]) -> None:
        self.lengths, self.counts, self.last = list(batch.lengths), list(counts), last
        self.start = last - batch.position_ids[last]
        self.masks: dict[Any, Any] = {}  # Layers share them, and with no window, so do steps.

    def __call__(
        self,
        q: Tensor,
        context: tuple[Tensor, Tensor],
        own: tuple[Tensor, Tensor] | None,
        window: int | None,
        causal: bool = True,
    ) -> Tensor:
        """`q[drafts, slots, heads, size]` stands at the last own keys, or with none, at `last`.

        The context's keys and values are `[tokens, kv heads, size]`, and the drafts' own are
        `[drafts, positions, kv heads, size]`.
        """
        slots, ahead = q.shape[1], own[0].shape[1] if own else 0
        places = torch.arange(ahead - slots, ahead, device=q.device)  # among the own keys
        key = slots, window, window and ahead
        if key not in self.masks:
            first = self.start[:, None].expand(-1, slots)
            if window:
                first = first.maximum(self.last[:, None] + places + 2 - window)
            self.masks[key] = (self._block_mask if _uses_flex(q) else self._dense_masks)(first)

        q = q.unflatten(2, (context[0].shape[1], -1))  # [drafts, slots, kv heads, group, size]
        q, scores = q * q.shape[-1] ** -0.5, q[..., :0]
        if own:
            distance = places[:, None] - torch.arange(ahead, device=q.device)
            seen = (distance.abs() < (window or ahead)) & ((distance >= 0) | (not causal))
            scores = _own_scores(q, own[0], seen)
        mix = _flex if _uses_flex(q) else self._one_by_one
        out, weights = mix(q, *context, scores, self.masks[key])
        return (_add_own(out, weights, own[1]) if own else out).flatten(2, 3)

    def _dense_masks(self, first: Tensor) -> list[Tensor]:
        keys = torch.arange(sum(self.lengths), device=first.device).split(self.lengths)
        bounds = zip(first.split(self.counts), self.last.split(self.counts), keys, strict=True)
        seen = ((at >= low[..., None]) & (at <= high[:, None, None]) for low, high, at in bounds)
        return [torch.where(x, 0, _HIDDEN).unsqueeze(2) for x in seen]  # [drafts, slots, 1, length]

    def _one_by_one(
        self, q: Tensor, keys: Tensor, values: Tensor, own_scores: Tensor, masks: list[Tensor]
    ) -> tuple[Tensor, Tensor]:
        by_draft = (x.movedim(2, 0).split(self.counts, 1) for x in (q, own_scores))
        by_token = (x.transpose(0, 1).split(self.lengths, 1) for x in (keys, values))
        mixed, own_weights = [], []
        for query, own, k, v, mask in zip(*by_draft, *by_token, masks, strict=True):
            scores = torch.einsum("hrsgd,hld->hrsgl", query, k) + mask
            weights = torch.cat([scores, own], -1).softmax(-1).to(v.dtype)
            shared, mine = weights.split([k.shape[1], own.shape[-1]], -1)
            mixed.append(torch.einsum("hrsgl,hld->hrsgd", shared, v))
            own_weights.append(mine)
        return torch.cat(mixed, 1).movedim(0, 2), torch.cat(own_weights, 1).movedim(0, 2)

    def _block_mask(self, first: Tensor) -> Any:
        low, high = first.flatten(), self.last[:, None].expand_as(first).flatten()

        def seen(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key >= low[query]) & (key <= high[query])

        return create_block_mask(seen, None, None, len(low), sum(self.lengths), first.device)


def _uses_flex(q: Tensor) -> bool:
    """FlexAttention has no backward pass on a CPU."""
    return compiling.on_gpu(q) and q.numel() > 0


@compiled_on_gpu
def _flex(
    q: Tensor, keys: Tensor, values: Tensor, own_scores: Tensor, mask: Any
) -> tuple[Tensor, Tensor]:
    """The context's scores enter the softmax beside the own ones as their log-sum-exp."""
    torch._dynamo.mark_static(q, 2)  # The kernel needs its numbers of heads fixed.
    torch._dynamo.mark_static(q, 3)
    rows, k, v = (x.transpose(0, 1)[None] for x in (q.flatten(2, 3).flatten(0, 1), keys, values))
    out, extra = flex_attention(
        rows, k, v, block_mask=mask, scale=1.0, enable_gqa=True, return_aux=AuxRequest(lse=True)
    )
    assert extra.lse is not None
    total = extra.lse[0].T.reshape(*q.shape[:-1], 1)
    weights = torch.cat([total, own_scores], -1).softmax(-1).to(q.dtype)
    return out[0].transpose(0, 1).reshape(q.shape) * weights[..., :1], weights[..., 1:]


@compiled_for_training
def _own_scores(q: Tensor, keys: Tensor, seen: Tensor) -> Tensor:
    return torch.einsum("rshgd,rphd->rshgp", q, keys).masked_fill(~seen[:, None, None], _HIDDEN)


@compiled_for_training
def _add_own(out: Tensor, weights: Tensor, values: Tensor) -> Tensor:
    return out + torch.einsum("rshgp,rphd->rshgd", weights, values)
