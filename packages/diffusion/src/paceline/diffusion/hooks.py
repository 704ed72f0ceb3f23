"""Paceline's attention and experts, plugged into transformers' DiffusionGemma."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from paceline.seqpack import InputError

_NAME = "paceline_canvases"


def prepare(model: Any) -> None:
    """Let the layers take a function in place of a mask. Other calls, as `generate`, use SDPA."""
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.integrations.moe import ExpertsInterface
    from transformers.masking_utils import sdpa_mask

    if (text := model.config.text_config)._attn_implementation == _NAME:
        return
    check_trainable(model)
    AttentionInterface.register(_NAME, _attention)
    AttentionMaskInterface.register(_NAME, sdpa_mask)
    ExpertsInterface.register(_NAME, _experts)
    text._attn_implementation = text._experts_implementation = _NAME


def check_trainable(model: Any) -> None:
    """Refuse a model whose loss in one pass would not be its own."""
    if obstacle := _obstacle(model):
        raise InputError(f"This DiffusionGemma cannot be trained: {obstacle}.")


def _obstacle(model: Any) -> str | None:
    """Text and canvases both run on the decoder's layers, so the encoder's must be their twins."""
    text, encoder = model.config.text_config, model.model.encoder.language_model
    decoder = model.model.decoder
    if text.use_bidirectional_attention == "all":
        return "its encoder is not causal, so a canvas would see its own answer"
    if text.attention_dropout or text.attention_bias:
        return "its attention has dropout or biases"
    if text._attn_implementation not in ("sdpa", _NAME):
        return f"it was loaded with {text._attn_implementation} attention, not sdpa"
    if encoder.norm.weight is not decoder.norm.weight:
        return "its encoder and its decoder do not share their weights"
    scalars = [torch.cat([x.layer_scalar for x in side.layers]) for side in (encoder, decoder)]
    if not scalars[0].is_meta and not torch.equal(*scalars):
        return "its encoder and its decoder differ in a layer_scalar"
    return None


def _attention(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """transformers' interface: `[1, heads, tokens, size]` in, and tokens before heads out."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    if not callable(mask):
        return sdpa_attention_forward(module, q, k, v, mask, **options)
    # Under autocast, the rotation has widened q and k.
    q, k, v = (x[0].transpose(0, 1).to(v.dtype) for x in (q, k, v))
    return mask(q, k, v, scale=options["scaling"])[None], None


def _experts(module: Any, hidden: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    """Grouped products ignore autocast, and in float32 they wait for the GPU in every layer."""
    from transformers.integrations.moe import grouped_mm_experts_forward

    device = hidden.device.type
    if not (torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)):
        return grouped_mm_experts_forward(module, hidden, index, weights)
    dtype, cast = torch.get_autocast_dtype(device), copy.copy(module)
    cast._parameters = {name: p.to(dtype) for name, p in module._parameters.items()}
    out = grouped_mm_experts_forward(cast, hidden.to(dtype), index, weights.to(dtype))
    return out.to(hidden.dtype)
