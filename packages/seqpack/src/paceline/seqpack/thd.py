"""A packed batch in Megatron's THD layout, whole or as one context-parallel rank's shard."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from paceline.seqpack.batch import IGNORED, PackedBatch, boundaries
from paceline.seqpack.errors import InputError


@dataclass(frozen=True)
class ThdBatch:
    """The tensors are `[1, tokens on this rank]`."""

    input_ids: Tensor
    position_ids: Tensor
    labels: Tensor  # shifted, as Megatron takes them: the token that follows each one
    loss_mask: Tensor
    source: Tensor  # each token's index in the packed batch, to gather features. -1 is padding.
    packed_seq_params: dict[str, Any]  # for `PackedSeqParams(**...)`. They describe the whole row.


def thd_length_multiple(cp_size: int = 1, sequence_parallel_size: int = 1) -> int:
    """What `to_thd` pads each sequence to a multiple of. Give it to `plan` as `length_multiple`."""
    return (2 * cp_size if cp_size > 1 else 1) * sequence_parallel_size


def to_thd(
    batch: PackedBatch, cp_size: int = 1, cp_rank: int = 0, sequence_parallel_size: int = 1
) -> ThdBatch:
    """Pad each sequence, cut it into `2 * cp_size` chunks, and keep two of them.

    A rank takes chunk `cp_rank` from the front and from the back, which evens out causal attention.
    `sequence_parallel_size` is the tensor-parallel size if sequence parallelism is on.
    """
    if not 0 <= cp_rank < cp_size or sequence_parallel_size < 1:
        raise InputError(
            f"There is no rank {cp_rank} of {cp_size} with a sequence-parallel size of "
            f"{sequence_parallel_size}. Ranks count from 0, and sizes from 1."
        )
    device, lengths = batch.input_ids.device, torch.tensor(batch.lengths)
    padded = lengths + -lengths % thd_length_multiple(cp_size, sequence_parallel_size)
    sequence = torch.repeat_interleave(padded)
    positions = torch.arange(len(sequence)) - (padded.cumsum(0) - padded)[sequence]
    chunk = positions * 2 * cp_size // padded[sequence]
    mine = torch.minimum(chunk, 2 * cp_size - 1 - chunk) == cp_rank
    sequence, positions = sequence[mine], positions[mine]
    source = (lengths.cumsum(0) - lengths)[sequence] + positions
    source = source.where(positions < lengths[sequence], -1).to(device, non_blocking=True)

    # Shifted before sharding. A sequence's last token gets the next one's first: never scored.
    labels = batch.labels.roll(-1)[source]
    real, full = boundaries(batch.lengths, device), boundaries(padded.tolist(), device)
    return ThdBatch(
        input_ids=batch.input_ids[source].where(source >= 0, 0)[None],
        position_ids=positions.to(device, non_blocking=True)[None],
        labels=labels.clamp(min=0)[None],
        loss_mask=(labels != IGNORED).float()[None],
        source=source[None],
        packed_seq_params={
            "qkv_format": "thd",
            "cu_seqlens_q": real,
            "cu_seqlens_kv": real,
            "cu_seqlens_q_padded": full,
            "cu_seqlens_kv_padded": full,
            "max_seqlen_q": int(padded.max()),
            "max_seqlen_kv": int(padded.max()),
            "pad_between_seqs": not torch.equal(lengths, padded),
        },
    )
