"""Each method's model and objective, by its name."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from paceline.draft.block_objective import BlockObjective
from paceline.draft.config import (
    BlockConfig,
    DraftConfig,
    Eagle3Config,
    Method,
    default_taps,
    imposed_window,
    layer_like,
)
from paceline.draft.dflash import DFlash, DSpark
from paceline.draft.eagle3 import Eagle3
from paceline.draft.eagle3_objective import Eagle3Objective
from paceline.draft.model import Draft
from paceline.draft.objective import DraftObjective
from paceline.seqpack import Head

_DSPARK: dict[str, Any] = {
    "markov_rank": 256,
    "enable_confidence_head": True,
    "confidence_head_with_markov": True,
}


@torch.no_grad()
def new_draft(
    method: Method,
    target: PreTrainedModel,
    vocabulary: Tensor,
    *,
    layers: int = 1,
    guesses: int = 7,
    taps: Sequence[int] | None = None,
    **sizes: int,
) -> Draft:
    """An untrained draft over the ids in `vocabulary`, which keeps those rows of the target's head.

    `guesses` sizes a block. `sizes` replace the target's own, such as its `intermediate_size`.
    """
    depth, own = target.config.get_text_config().num_hidden_layers, layer_like(target.config)
    sizes = {"num_key_value_heads": _key_value_heads(own)} | sizes
    shared: dict[str, Any] = {
        "method": method,
        "layer": layer_like(target.config, num_hidden_layers=layers, **sizes),
        "windows": (imposed_window(target.config),) * layers,
        "qk_norm": method != "eagle3",
        "taps": tuple(sorted(taps or default_taps(depth, method))),
        "draft_vocab_size": len(vocabulary),
    }
    config: DraftConfig = Eagle3Config(**shared)
    if method != "eagle3":
        from_anchor = method == "dspark"
        config = BlockConfig(
            **shared,
            **(_DSPARK if from_anchor else {}),
            block_size=guesses + (not from_anchor),
            mask_token_id=_mask_token(embedding_of(target)),
            sample_from_anchor=from_anchor,
        )
    config.check_fits(target.config)
    draft = build(config)
    draft.d2t.copy_(vocabulary - torch.arange(len(vocabulary)))
    draft.lm_head.weight.copy_(Head.of(target).weight[vocabulary])
    # Logits start with a spread of 1. From larger ones, the first steps go on shrinking them.
    draft.norm.weight.div_(draft.lm_head.weight.var(0, correction=0).sum().sqrt())
    if isinstance(draft, DSpark):
        draft.markov_head.markov_w2.weight.zero_()
    return draft


def build(config: DraftConfig) -> Draft:
    if isinstance(config, Eagle3Config):
        return Eagle3(config)
    assert isinstance(config, BlockConfig)
    return DSpark(config) if config.markov_rank else DFlash(config)


def objective_for(draft: Draft, target: PreTrainedModel, **settings: Any) -> DraftObjective:
    """The objective of `draft`'s method, on `draft`'s device. `settings` are its fields."""
    head, like = Head.of(target), draft.fc.weight
    rows = head.weight.detach()
    if len(draft.vocabulary) < len(rows):
        rows = rows[draft.vocabulary.to(rows.device)]
    kind = Eagle3Objective if isinstance(draft, Eagle3) else BlockObjective
    teacher = replace(
        head, weight=rows.to(like.device, torch.bfloat16 if like.is_cuda else like.dtype)
    )
    return kind(embedding_of(target).to(like.device), teacher, **settings)


def _key_value_heads(layer: PreTrainedConfig) -> int:
    """The target's, or more if it is small: all that a draft copies passes through their values."""
    heads, wanted = layer.num_attention_heads, min(layer.hidden_size, 1024) / layer.head_dim
    counts = range(layer.num_key_value_heads, heads)
    return next((count for count in counts if not heads % count and count >= wanted), heads)


def embedding_of(target: PreTrainedModel) -> Tensor:
    return target.get_input_embeddings().get_parameter("weight").detach()


def _mask_token(embedding: Tensor) -> int:
    """The rarest token whose embedding is not faint, as those of padding rows can be."""
    norms = embedding.norm(dim=1)
    return int((norms >= norms.median()).nonzero()[-1])
