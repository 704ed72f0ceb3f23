"""Supervised fine-tuning as an objective, and the check that a model suits it."""

from typing import TYPE_CHECKING

import torch

from paceline.seqpack.batch import Example, PackedBatch, collate
from paceline.seqpack.errors import InputError
from paceline.seqpack.losses import Head, linear_cross_entropy
from paceline.seqpack.models import final_states, scoring_states
from paceline.seqpack.objective import ObjectiveResult

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def sft_objective(model: "PreTrainedModel", batch: PackedBatch) -> ObjectiveResult:
    """The cross-entropy of the batch's scored tokens. A router's auxiliary loss is not added."""
    loss = linear_cross_entropy(scoring_states(model, batch), Head.of(model), batch.targets)
    return ObjectiveResult(loss, batch.scored.new_full((), len(batch.scored)), {})


@torch.no_grad()
def check_packed_logits(model: "PreTrainedModel") -> None:
    """Refuse a model, in eval mode, whose own logits differ from those of a packed row.

    This catches a head or a layer of a kind that `Head.of` and `packing_obstacle` do not know.
    """
    tokens = torch.arange(40, 56)
    other = torch.cat([tokens[:4], tokens[4:] - 20])
    batch = collate([Example(ids, ids > 0) for ids in (other, tokens)], model.device)
    own = model(input_ids=batch.input_ids[None, len(tokens) :], use_cache=False).logits[0].float()
    refusal = f"This {model.config.model_type} model cannot be trained"
    try:
        packed = Head.of(model).logits(final_states(model, batch)[len(tokens) :])
    except (RuntimeError, AttributeError) as failure:
        raise InputError(f"{refusal}: it is not a decoder and a head ({failure}).") from failure
    # The median, since rounding may send a token to another expert.
    error = ((packed - own).norm(dim=-1) / own.norm(dim=-1)).median()
    if not error < (1e-3 if model.dtype == torch.float32 else 0.1):
        raise InputError(f"{refusal}: its logits in a packed row are {error:.1%} off its own.")
