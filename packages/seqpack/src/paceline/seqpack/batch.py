"""Examples, and the row that several of them are packed into."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass(frozen=True)
class Example:
    """One sequence. Every tensor has one entry a token along its first dimension."""

    input_ids: Tensor
    loss_mask: Tensor  # true on the tokens to be learned, unshifted
    features: Mapping[str, Tensor] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.input_ids)


@dataclass(frozen=True)
class PackedBatch:
    """Sequences end to end, with no padding.

    `lengths` and `scored_lengths` live on the host, so splitting by them never waits for a GPU.
    """

    input_ids: Tensor  # [tokens]
    position_ids: Tensor  # [tokens], from 0 in each sequence
    scored: Tensor  # indices of the tokens to be learned. None is a sequence's first.
    features: Mapping[str, Tensor]  # [tokens, ...]
    lengths: tuple[int, ...]
    scored_lengths: tuple[int, ...]


def collate(examples: Sequence[Example], device: torch.device | str = "cpu") -> PackedBatch:
    """Pack `examples` into one row on `device`."""

    def join(tensors: list[Tensor]) -> Tensor:
        return torch.cat(tensors).to(device, non_blocking=True)

    positions = [torch.arange(len(example)) for example in examples]
    masks = [e.loss_mask & (p > 0) for e, p in zip(examples, positions, strict=True)]
    return PackedBatch(
        input_ids=join([example.input_ids for example in examples]),
        position_ids=join(positions),
        scored=torch.cat(masks).nonzero()[:, 0].to(device, non_blocking=True),
        features={
            name: join([example.features[name] for example in examples])
            for name in examples[0].features
        },
        lengths=tuple(map(len, examples)),
        scored_lengths=tuple(int(mask.sum()) for mask in masks),
    )
