"""A draft's shape, worked out from its target's and checked against it."""

import copy
from dataclasses import dataclass, replace
from typing import Any, Literal

from transformers import MistralConfig, PreTrainedConfig

from paceline.seqpack import InputError

Method = Literal["eagle3", "dflash", "dspark"]
LAYER_FIELDS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "rms_norm_eps",
    "vocab_size",
    "max_position_embeddings",
    "rope_parameters",
)


@dataclass(frozen=True, kw_only=True)
class DraftConfig:
    method: Method
    layer: PreTrainedConfig  # holds `LAYER_FIELDS`
    windows: tuple[int | None, ...]  # how many positions each layer sees, its own included
    qk_norm: bool
    taps: tuple[int, ...]  # each layer's input, and after those the last layer's output
    draft_vocab_size: int
    own_embedding: bool = False  # Otherwise it reads the target's.

    def check_fits(self, target: PreTrainedConfig) -> None:
        """Refuse a target that this draft was not made for."""
        if misfits := self.misfits(target):
            raise InputError(misfits[0])

    def misfits(self, target: PreTrainedConfig) -> list[str]:
        target, found = target.get_text_config(), []
        for name in ("vocab_size", "hidden_size"):
            if (own := getattr(self.layer, name)) != (due := getattr(target, name)):
                found.append(f"The draft's {name} is {own}, but the target's is {due}.")
        if not all(0 <= tap <= target.num_hidden_layers for tap in self.taps):
            found.append(
                f"The draft's aux_hidden_state_layer_ids are {list(self.taps)}, but the target's "
                f"states are 0 to {target.num_hidden_layers}."
            )
        return [f"{misfit} Use a draft that was made for this model." for misfit in found]


@dataclass(frozen=True, kw_only=True)
class Eagle3Config(DraftConfig):
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = True  # This and the next are version 3.1's.
    norm_output: bool = True


@dataclass(frozen=True, kw_only=True)
class BlockConfig(DraftConfig):
    """DFlash's, and with a `markov_rank`, DSpark's."""

    block_size: int
    mask_token_id: int
    sample_from_anchor: bool
    sliding_window_non_causal: bool = True
    markov_rank: int = 0
    enable_confidence_head: bool = False
    confidence_head_with_markov: bool = False

    @property
    def guesses(self) -> int:
        """How many tokens a whole block proposes."""
        return self.block_size - (not self.sample_from_anchor)

    def is_causal(self, layer: int) -> bool:
        return self.windows[layer] is not None and not self.sliding_window_non_causal

    def as_served(self) -> "BlockConfig":
        """vLLM gives all of DFlash's layers one causality, so a mixed draft gets none."""
        kinds = {self.is_causal(layer) for layer in range(len(self.windows))}
        if True in kinds and (len(kinds) == 1 or self.method == "dspark"):
            return self
        return replace(self, sliding_window_non_causal=True)


def default_taps(num_layers: int, method: Method = "eagle3") -> tuple[int, ...]:
    """The target's layers whose inputs a draft reads: three for EAGLE-3, and five for the others.

    >>> default_taps(30), default_taps(30, "dflash"), default_taps(2)
    ((2, 15, 27), (2, 8, 15, 21, 27), (0, 1))
    """
    count = 3 if method == "eagle3" else 5
    if num_layers < count + 4:
        return tuple(range(num_layers)[-count:])
    first, middle, last = 2, num_layers // 2, num_layers - 3
    between = ((first + middle) // 2, (middle + last) // 2)[: count - 3]
    return tuple(sorted((first, middle, last, *between)))


def layer_config(**fields: Any) -> PreTrainedConfig:
    """Mistral's class reads old and new rotary keys, and lets heads not divide the width."""
    return MistralConfig(sliding_window=None, **copy.deepcopy(fields))


def layer_like(target: PreTrainedConfig, **changes: Any) -> PreTrainedConfig:
    """Dense layers with the sizes of the target's first, and the rotation of its global ones."""
    first = target.get_text_config().per_layer_config[0]
    fields: Any = {name: getattr(first, name, None) for name in LAYER_FIELDS}
    rope = fields["rope_parameters"]
    return layer_config(**fields | {"rope_parameters": rope.get("full_attention", rope)} | changes)


def imposed_window(target: PreTrainedConfig) -> int | None:
    """The window of a target whose layers all slide. vLLM applies it to the draft too."""
    target = target.get_text_config()
    if "full_attention" in (getattr(target, "layer_types", None) or ()):
        return None
    return getattr(target, "sliding_window", None)
