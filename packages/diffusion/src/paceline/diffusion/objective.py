"""Diffusion fine-tuning as an objective."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from paceline.diffusion.batch import CanvasBatch
from paceline.diffusion.chunked import boosted_cross_entropy, expected_embeddings
from paceline.diffusion.passes import canvas_states
from paceline.diffusion.variants import observed_boost, time_weight
from paceline.seqpack import Head, ObjectiveResult, PackedBatch


def diffusion_objective(model: Any, batch: PackedBatch) -> ObjectiveResult:
    """Score every canvas of the batch in one pass. The count is the canvases' tokens.

    Their quotient is the mean over canvases of Megatron Bridge's loss for that canvas alone.
    """
    if not isinstance(batch, CanvasBatch):
        raise TypeError("The batch has no canvases. Make it with a CanvasCollator.")
    head = Head.of(model)
    text, canvases = canvas_states(model, batch, partial(expected_embeddings, head=head))
    return canvas_loss(text, canvases, head, batch)


def canvas_loss(text: Tensor, canvases: Tensor, head: Head, batch: CanvasBatch) -> ObjectiveResult:
    """Both losses from the final states, in one sweep over the head."""
    settings, length, split = batch.settings, batch.xt.shape[1], batch.xt.numel()

    def by_token(x: Tensor) -> Tensor:
        return x[:, None].expand(-1, length).flatten()

    by_time = by_token(time_weight(settings.variant, batch.t, settings.weight_clip))
    by_share = batch.scored_shares * length
    boost = observed_boost(settings.variant, batch.t, len(head.weight))
    boosts = by_time.new_zeros(split + len(batch.scored))
    if boost is not None:
        boosts[:split] = by_token(boost)
    loss, terms = boosted_cross_entropy(
        torch.cat([canvases, text[batch.scored - 1]]) if len(batch.scored) else canvases,
        head,
        torch.cat([batch.x0.flatten(), batch.targets]),
        torch.cat(
            [settings.decoder_loss_weight * by_time, settings.encoder_loss_weight * by_share]
        ),
        torch.cat([batch.xt.flatten(), batch.targets]),
        boosts,
    )
    metrics = {"diffusion_loss": (terms[:split] * by_time).sum()}
    if len(batch.scored):
        metrics["encoder_loss"] = (terms[split:] * by_share).sum()
    return ObjectiveResult(loss, batch.scored.new_full((), split), metrics)
