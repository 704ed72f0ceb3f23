"""A draft's shape, worked out from its target's."""

import copy
from dataclasses import dataclass
from typing import Any

from transformers import MistralConfig, PreTrainedConfig

LAYER_FIELDS = (
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "rms_norm_eps",
    "vocab_size",
    "max_position_embeddings",
    "rope_parameters",
    "sliding_window",
)


def default_taps(num_layers: int) -> tuple[int, ...]:
    """An early, a middle and a late layer, whose inputs a draft reads.

    >>> default_taps(30), default_taps(4), default_taps(2)
    ((2, 15, 27), (1, 2, 3), (0, 1))
    """
    if num_layers >= 7:
        return 2, num_layers // 2, num_layers - 3
    return tuple(range(num_layers)[-3:])


@dataclass(frozen=True)
class Eagle3Config:
    # The one decoder layer is Llama's whatever the target is. Mistral's config describes the same
    # layer, and also allows a window, and a number of heads that does not divide the width.
    layer: PreTrainedConfig
    taps: tuple[int, ...]  # indices into transformers' `hidden_states`
    draft_vocab_size: int

    @classmethod
    def for_target(cls, target: PreTrainedConfig, draft_vocab_size: int) -> "Eagle3Config":
        """Take the widths, rotary settings and attention window of `target`."""
        fields: Any = {name: copy.deepcopy(getattr(target, name, None)) for name in LAYER_FIELDS}
        if "full_attention" in (getattr(target, "layer_types", None) or ()):
            # vLLM gives a draft the window only if all layers slide.
            fields["sliding_window"] = None
        layer = MistralConfig(num_hidden_layers=1, **fields)
        return cls(layer, default_taps(target.num_hidden_layers), draft_vocab_size)
