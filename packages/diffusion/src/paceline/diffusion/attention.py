"""Attention over a row's clean text, and from its canvases. Tensors are `[tokens, heads, size]`."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from paceline.diffusion.batch import CanvasBatch, within_window
from paceline.seqpack import packed_attention


def text_mask(places: Tensor, blocks: Tensor | None, window: int | None) -> Tensor:
    """Which of a text's tokens each sees: earlier ones within the window, and all of its image."""
    back = places[:, None] - places
    seen = (back >= 0) & (back < window) if window else back >= 0
    return seen if blocks is None else seen | (blocks[..., None] == blocks[..., None, :])


def joint_mask(batch: CanvasBatch, tokens: int, canvases: int, window: int | None) -> Tensor:
    """Who sees whom among the batch's first `tokens`, followed by its first `canvases`."""
    device, length = batch.xt.device, batch.xt.shape[1]
    places = torch.arange(tokens, device=device)
    starts = places - batch.position_ids[:tokens]
    blocks = None if batch.image_blocks is None else batch.image_blocks[:tokens]
    seen = torch.zeros(2 * [tokens + canvases * length], dtype=torch.bool, device=device)
    seen[:tokens, :tokens] = text_mask(places, blocks, window) & (starts[:, None] == starts)
    for number, context in enumerate(batch.contexts[:canvases]):
        own = slice(tokens + number * length, tokens + (number + 1) * length)
        before = within_window(context, window)
        for keys in (slice(before.start, before.stop), own):
            seen[own, keys].fill_(True)
    return seen


def text_attention(
    q: Tensor, k: Tensor, v: Tensor, batch: CanvasBatch, window: int | None, scale: float
) -> Tensor:
    """Each example apart. Without a GPU's packed kernel, neighbours of one length share a call."""
    if q.is_cuda and batch.image_blocks is None:
        return packed_attention(q, k, v, batch.lengths, scale=scale, window=window)
    # A GPU's kernels for masks take no grouped heads.
    k, v = (
        x[:, :, None].expand(-1, -1, q.shape[1] // x.shape[1], -1).flatten(1, 2) for x in (k, v)
    )
    runs, outputs, start = _runs(batch.lengths), [], 0
    sizes = [count * length for count, length in runs]
    for shape, *parts in zip(runs, *(x.split(sizes) for x in (q, k, v)), strict=True):
        blocks, stop = batch.image_blocks, start + len(parts[0])
        blocks = None if blocks is None else blocks[start:stop].view(shape)[:, None]
        mask = text_mask(torch.arange(shape[1], device=q.device), blocks, window)
        query, key, value = (part.unflatten(0, shape).transpose(1, 2) for part in parts)
        out = F.scaled_dot_product_attention(query, key, value, mask, scale=scale)
        outputs.append(out.transpose(1, 2).flatten(0, 1))
        start = stop
    return torch.cat(outputs)


@dataclass(frozen=True)
class Sight:
    """What each canvas sees in one kind of layer. All its tokens see the same: there is no mask."""

    index: Tensor  # of each canvas's keys in turn, among the text's followed by the canvases'
    runs: list[tuple[int, int]]  # so many neighbouring canvases have so many keys each
    length: int

    @classmethod
    def of(cls, batch: CanvasBatch, canvases: int, window: int | None) -> "Sight":
        """For the first `canvases` of the batch."""
        length, text = batch.xt.shape[1], len(batch.input_ids)
        seen = [within_window(context, window) for context in batch.contexts[:canvases]]
        own = text + np.arange(canvases * length).reshape(canvases, length)
        index = np.concatenate(
            [
                x
                for r, keys in zip(seen, own, strict=True)
                for x in (np.arange(r.start, r.stop), keys)
            ]
        )
        moved = torch.from_numpy(index).to(batch.xt.device, non_blocking=True)
        return cls(moved, _runs([len(context) + length for context in seen]), length)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, text_k: Tensor, text_v: Tensor, scale: float
    ) -> Tensor:
        heads, size = k.shape[1:]
        # As a lookup, its gradient is added up in a fixed order on every device.
        keys, values = (
            F.embedding(self.index, torch.cat(pair).flatten(1)).split([n * m for n, m in self.runs])
            for pair in ((text_k, k), (text_v, v))
        )
        queries, outputs = q.split([count * self.length for count, _ in self.runs]), []
        for (count, _), query, *pair in zip(self.runs, queries, keys, values, strict=True):
            key, value = (x.view(count, -1, heads, size).transpose(1, 2) for x in pair)
            # Query heads that share a key head become more queries of that head.
            query = query.reshape(count, self.length, heads, -1, size).transpose(1, 2)
            out = F.scaled_dot_product_attention(query.flatten(2, 3), key, value, scale=scale)
            outputs.append(out.reshape(query.shape).transpose(1, 2).reshape(-1, *q.shape[1:]))
        return torch.cat(outputs)


def _runs(sizes: Sequence[int]) -> list[tuple[int, int]]:
    return [(len(list(run)), size) for size, run in groupby(sizes)]
