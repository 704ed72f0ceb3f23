"""Running transformers' DiffusionGemma on a row: its text once, then all its canvases at once."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from paceline.diffusion.attention import Sight, text_attention
from paceline.diffusion.batch import CanvasBatch
from paceline.diffusion.hooks import prepare
from paceline.seqpack import InputError

# From the final states of a first pass to the self-conditioning signal. Both are `[tokens, width]`.
Conditioning: TypeAlias = Callable[[Tensor], Tensor]


def canvas_states(
    model: Any, batch: CanvasBatch, conditioning: Conditioning
) -> tuple[Tensor, Tensor]:
    """What the head reads at the row's clean tokens, and at its canvases' tokens.

    A model that is not transformers' has a `canvas_states(batch, conditioning)` of its own.
    """
    if own := getattr(model, "canvas_states", None):
        return own(batch, conditioning)
    prepare(model)
    decoder, length = model.model.decoder, batch.xt.shape[1]
    text, memory = _encode(model, batch)
    embedded = decoder.embed_tokens(batch.xt.flatten())
    signal = torch.zeros_like(embedded)
    if rows := batch.conditioned * length:
        with without_gradient():
            first = _denoise(decoder, batch, memory, embedded[:rows], signal[:rows])
        signal[:rows] = conditioning(first)
    return text, _denoise(decoder, batch, memory, embedded, signal)


@contextmanager
def without_gradient() -> Iterator[None]:
    """Autocast's copies of the weights that were made in here would have no gradient afterwards."""
    with torch.no_grad():
        yield
    torch.clear_autocast_cache()


@dataclass
class _Reading:
    """One layer's attention over the text. It notes the keys and values for the canvases."""

    batch: CanvasBatch
    window: int | None
    noted: list[tuple[Tensor, Tensor]] | None

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        if self.noted is not None:
            self.noted.append((k, v))
            self.noted = None  # Checkpointing calls again, and holds this object meanwhile.
        return text_attention(q, k, v, self.batch, self.window, scale)


def _encode(model: Any, batch: CanvasBatch) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
    """The decoder's layers do this too: they can be checkpointed, and hold the only adapters."""
    decoder = model.model.decoder
    hidden = decoder.embed_tokens(batch.input_ids)
    if batch.images:
        features = model.model.encoder.get_image_features(*batch.images).pooler_output
        hidden = hidden.index_copy(0, batch.image_places, features.to(hidden.dtype))
    memory: list[tuple[Tensor, Tensor]] = []
    readers = [_Reading(batch, layer.self_attn.sliding_window, memory) for layer in decoder.layers]
    states = _run(decoder, hidden, batch.position_ids, readers)
    if decoder.is_activation_checkpointing and states.requires_grad > memory[-1][0].requires_grad:
        raise InputError(
            "Reentrant checkpointing loses the text's gradient. Set use_reentrant=False."
        )
    return states, memory


def _denoise(
    decoder: Any,
    batch: CanvasBatch,
    memory: list[tuple[Tensor, Tensor]],
    embedded: Tensor,
    signal: Tensor,
) -> Tensor:
    """The final states of as many of the batch's canvases as `embedded` holds."""
    canvases = len(embedded) // batch.xt.shape[1]
    windows = [layer.self_attn.sliding_window for layer in decoder.layers]
    sights = {window: Sight.of(batch, canvases, window) for window in set(windows)}
    attentions = [
        partial(sights[window].attend, text_k=k, text_v=v)
        for window, (k, v) in zip(windows, memory, strict=True)
    ]
    hidden = decoder.self_conditioning(embedded, signal)
    return _run(decoder, hidden, batch.canvas_positions[:canvases].flatten(), attentions)


def _run(decoder: Any, hidden: Tensor, positions: Tensor, attentions: list[Any]) -> Tensor:
    hidden, kinds = hidden[None], decoder.text_config.layer_types
    rotations = {kind: decoder.rotary_emb(hidden, positions[None], kind) for kind in set(kinds)}
    for layer, kind, attention in zip(decoder.layers, kinds, attentions, strict=True):
        hidden = layer(hidden, position_embeddings=rotations[kind], attention_mask=attention)
    return decoder.norm(hidden)[0]
