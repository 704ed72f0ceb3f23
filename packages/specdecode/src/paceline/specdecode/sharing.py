"""Giving a draft its target's embedding and head, by the rules of vLLM's EAGLE loader."""

from typing import Any

import torch
from torch import Tensor, nn

from paceline.specdecode.head_copy import HeadFormat, quantized_lm_head_copy

_COMPARED = 2**22  # numbers at a time, so that a nearly full GPU has room for the comparison


def get_target_lm_head(
    target_model: nn.Module, target_language_model: nn.Module
) -> nn.Module | None:
    """A multimodal target keeps its head in its language model."""
    return _first((target_language_model, "lm_head"), (target_model, "lm_head"))


def maybe_share_target_embed(
    draft_model: nn.Module,
    draft_inner: nn.Module,
    target_inner: nn.Module,
    *,
    pipeline_size: int = 1,
) -> None:
    """Make `draft_inner.embed_tokens` the target's, unless the draft has a different one."""
    flag = "has_own_embed_tokens"
    if pipeline_size > 1 and not hasattr(draft_model, flag):
        return
    embedding = _first((target_inner, "embed_tokens"), (target_inner, "embedding"))
    embedding = getattr(embedding, "base_layer", embedding)  # vLLM's and PEFT's LoRA wrappers
    # A pipeline stage stands an identity in for a layer that another stage holds.
    if embedding is None or isinstance(embedding, nn.Identity):
        if hasattr(draft_inner, "embed_tokens") and not getattr(draft_model, flag, False):
            raise RuntimeError(
                f"{type(draft_model).__name__} reads its target's embedding, "
                "which this part of the target does not hold."
            )
    elif _shares(draft_model, flag, getattr(draft_inner, "embed_tokens", None), embedding):
        draft_inner.embed_tokens = embedding


def share_target_lm_head(
    draft_model: nn.Module,
    target_lm_head: nn.Module | None,
    quantization: HeadFormat | None,
    can_share: bool = True,
) -> nn.Module | None:
    """Install and return the target's head or its quantized copy. None if nothing is shared."""
    if quantization and getattr(draft_model, "quantizes_own_lm_head", False):
        return None
    own = getattr(draft_model, "lm_head", None)
    if (
        can_share
        and target_lm_head is not None
        and _shares(draft_model, "has_own_lm_head", own, target_lm_head)
    ):
        head = target_lm_head
        draft_model.lm_head = quantized_lm_head_copy(head, quantization) if quantization else head
        return draft_model.lm_head
    if quantization:
        raise ValueError(
            f"{type(draft_model).__name__} does not share its target's head, "
            f"so there is none to copy in {quantization}."
        )
    return None


def _first(*places: tuple[nn.Module, str]) -> nn.Module | None:
    found = (getattr(module, name, None) for module, name in places)
    return next((module for module in found if module is not None), None)


def _shares(draft: nn.Module, flag: str, own: Any, targets: Any) -> bool:
    if not getattr(draft, flag, False):
        return True
    first, second = (getattr(module, "weight", None) for module in (own, targets))
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return False
    rows = max(_COMPARED // max(first[:1].numel(), 1), 1)
    pieces = zip(first.split(rows), second.split(rows), strict=False)
    return first.shape == second.shape and all(torch.equal(a, b.to(a.device)) for a, b in pieces)
