"""Megatron Bridge's DiffusionGemma, for the objective. It needs the `megatron` extra."""

from typing import Any

import torch
from megatron.bridge.models.diffusion_gemma import DiffusionGemmaModel
from megatron.core.tensor_parallel import gather_from_tensor_model_parallel_region
from torch import Tensor

from paceline.diffusion.attention import joint_mask
from paceline.diffusion.batch import CanvasBatch
from paceline.diffusion.passes import Conditioning, without_gradient
from paceline.seqpack import Head, InputError


class CanvasModel(DiffusionGemmaModel):
    """A row's text and all its canvases go through the layers together, as Bridge's one does.

    Only attention's mask tells them apart, so Megatron can recompute any layer.
    """

    @classmethod
    def of(cls, model: Any) -> "CanvasModel":
        """Turn what Bridge's provider made into one. Its `forward` and its weights stay."""
        config = model.config
        split = config.pipeline_model_parallel_size * config.context_parallel_size > 1
        if split or config.sequence_parallel:
            raise InputError("DiffusionGemma trains with data, tensor and expert parallelism only.")
        model.__class__ = cls
        return model

    def head(self) -> Head:
        """Tensor-parallel peers gather the weight, and each keeps its own part of the gradient."""
        weight, config = self.shared_embedding_or_output_weight(), self.config
        if config.tensor_model_parallel_size > 1:
            group = self.language_model.pg_collection.tp
            weight = gather_from_tensor_model_parallel_region(weight.T, group).T
        return Head(weight[: config.text_config.vocab_size], softcap=config.final_logit_softcapping)

    def canvas_states(
        self, batch: CanvasBatch, conditioning: Conditioning
    ) -> tuple[Tensor, Tensor]:
        length, embedding = batch.xt.shape[1], self.language_model.embedding
        text, embedded = (embedding(x.view(1, -1), None)[:, 0] for x in (batch.input_ids, batch.xt))
        if batch.images:
            pixels, places = batch.images
            features = self.get_image_features(pixels.to(text.dtype), places)
            text = text.index_copy(0, batch.image_places, features.to(text.dtype))
        signal = torch.zeros_like(embedded)
        # Experts exchange tokens between ranks, so each rank makes the pass if any may need it.
        exchanging = self.config.expert_model_parallel_size > 1 and batch.settings.self_conditioning
        if canvases := batch.conditioned or int(bool(exchanging)):
            rows, context = canvases * length, text[: batch.contexts[canvases - 1].stop]
            with without_gradient():
                _, first = self._pass(batch, context, embedded[:rows], signal[:rows])
            if batch.conditioned:
                signal[:rows] = conditioning(first)
        return self._pass(batch, text, embedded, signal)

    def _pass(
        self, batch: CanvasBatch, text: Tensor, embedded: Tensor, signal: Tensor
    ) -> tuple[Tensor, Tensor]:
        """On as much of the batch's text, and as many of its canvases, as are given."""
        length, model = batch.xt.shape[1], self.language_model
        canvases, windows = len(embedded) // length, (self.config.window_size, None)
        seen = torch.stack([joint_mask(batch, len(text), canvases, window) for window in windows])
        positions = batch.position_ids[: len(text)], batch.canvas_positions[:canvases].flatten()
        tables = model.rotary_pos_emb(max(batch.lengths) + length)
        states = model.decoder(
            hidden_states=torch.cat([text, self.self_conditioning(embedded, signal)])[:, None],
            attention_mask=~seen[None],
            rotary_pos_emb=tuple(table[torch.cat(positions)] for table in tables),
        )
        return states[: len(text), 0], states[len(text) :, 0]
