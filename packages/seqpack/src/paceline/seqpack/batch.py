"""Examples, and the row that several of them are packed into."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from paceline.seqpack.prefixes import SharedPrefixes, shared_prefixes

IGNORED = -100  # transformers' label for a token that is not learned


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
    prefixes: SharedPrefixes | None = None

    @property
    def targets(self) -> Tensor:
        """The scored tokens. The states at `scored - 1` predict them."""
        return self.input_ids[self.scored]

    @property
    def labels(self) -> Tensor:
        """`input_ids`, unshifted, with -100 on each token that is not scored."""
        return torch.full_like(self.input_ids, IGNORED).scatter_(0, self.scored, self.targets)

    def for_transformers(self) -> dict[str, Any]:
        """Arguments for a model with SDPA, FlexAttention or FlashAttention, `labels` aside.

        The first two find the boundaries from the positions, but only if there is neither an
        attention mask nor a cache. Add neither.
        """
        offsets, longest = boundaries(self.lengths, self.input_ids.device), max(self.lengths)
        return {
            "input_ids": self.input_ids[None],
            "position_ids": self.position_ids[None],
            "cu_seq_lens_q": offsets,
            "cu_seq_lens_k": offsets,
            "max_length_q": longest,
            "max_length_k": longest,
            "use_cache": False,
        }


def boundaries(lengths: Sequence[int], device: torch.device) -> Tensor:
    """Where each sequence starts, and where the last ends, in the int32 that kernels take."""
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32).to(device, non_blocking=True)


def collate(examples: Sequence[Example], device: torch.device | str = "cpu") -> PackedBatch:
    """Pack `examples` into one row on `device`."""

    def join(tensors: list[Tensor]) -> Tensor:
        return torch.cat(tensors).to(device, non_blocking=True)

    shapes = [(len(example), len(example.loss_mask)) for example in examples]
    if not shapes or any(tokens != flags or not tokens for tokens, flags in shapes):
        raise ValueError(f"Expected examples with tokens and a mask as long, but got {shapes}.")
    positions = torch.cat([torch.arange(length) for length, _ in shapes])
    mask = torch.cat([example.loss_mask for example in examples]).cpu().bool() & (positions > 0)
    lengths = tuple(length for length, _ in shapes)
    return PackedBatch(
        input_ids=join([example.input_ids for example in examples]),
        position_ids=positions.to(device, non_blocking=True),
        scored=mask.nonzero()[:, 0].to(device, non_blocking=True),
        features={
            name: join([example.features[name] for example in examples])
            for name in examples[0].features
        },
        lengths=lengths,
        scored_lengths=tuple(int(part.sum()) for part in mask.split(lengths)),
        prefixes=shared_prefixes([example.input_ids for example in examples], device),
    )
