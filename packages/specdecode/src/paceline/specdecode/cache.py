"""The static key-value cache, and where a pass's tokens go in it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from paceline.specdecode.kernels.tile import COLUMNS

PREFILL_TOKENS = 512  # bounds the activations of a long prompt


def _whole_tiles(length: int) -> int:
    return -(-length // COLUMNS) * COLUMNS


def cache_shapes(config: PreTrainedConfig, slots: int, length: int) -> list[tuple[int, ...]]:
    """Each layer's `[2, slots, kv heads, length, head size]`."""
    shapes: list[tuple[int, ...]] = []
    for index in range(config.num_hidden_layers):
        layer = config.per_layer_config[index]
        size = getattr(layer, "head_dim", None) or layer.hidden_size // layer.num_attention_heads
        shapes.append((2, slots, layer.num_key_value_heads, _whole_tiles(length), size))
    return shapes


@dataclass(frozen=True)
class Span:
    """Equally many consecutive tokens from each of several sequences."""

    places: Tensor  # [sequences, 2]: the cache slot, and the position of the first token
    length: int

    @classmethod
    def at(cls, places: Sequence[tuple[int, int]], length: int, device: torch.device) -> "Span":
        return cls(torch.tensor(places, device=device), length)

    @cached_property
    def index(self) -> tuple[Tensor, Tensor]:
        """Picks `[sequences, length]` out of `[slots, positions]`."""
        steps = torch.arange(self.length, device=self.places.device)
        return self.places[:, :1], self.places[:, 1:] + steps

    @property
    def positions(self) -> Tensor:
        """`[sequences * length]`."""
        return self.index[1].flatten()


class Slots:
    """All that is kept of each position: both models' keys and values, and the target's states."""

    def __init__(
        self,
        configs: Sequence[PreTrainedConfig | None],
        states: dict[str, tuple[int, ...]],
        count: int,
        length: int,
        like: Tensor,
    ) -> None:
        """`configs` are the target's and any draft's. `states` has a position's shape of each."""
        self.target, self.draft = (
            [like.new_zeros(shape) for shape in cache_shapes(config, count, length)]
            if config
            else []
            for config in configs
        )
        self.states = {name: like.new_empty(count, length, *x) for name, x in states.items()}
        self.length, self.device = length, like.device
        self.read = [0] * count  # how many positions the draft has read

    def span(self, places: Sequence[tuple[int, int]], length: int) -> Span:
        """The kernels check no bounds, so this does."""
        if not all(0 <= start <= self.length - length for _, start in places):
            raise IndexError("A token lies outside the cache.")
        return Span.at(places, length, self.device)

    def share(self, source: int, slot: int, count: int) -> None:
        """Start `slot` with the first `count` positions of `source`."""
        self.read[slot] = min(self.read[source], count)
        if source != slot and count:
            tiles = slice(_whole_tiles(count))  # A CPU's keys are stored by the tile.
            for cache in self.target + self.draft:
                cache[:, slot, :, tiles] = cache[:, source, :, tiles]
            for states in self.states.values():
                states[slot, :count] = states[source, :count]


def example_inputs(
    config: PreTrainedConfig, device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, list[tuple[Tensor, list[int]]]]:
    """To compile with: positions, then a layer's cache and places with their varying dims."""
    # The varying sizes all differ, or the compiler would tie them together.
    span = Span.at([(0, 0), (1, 0), (2, 0)], length=2, device=device)
    cache = torch.zeros(cache_shapes(config, slots=5, length=1)[0], device=device, dtype=dtype)
    return span.positions, [(cache, [1, 3]), (span.places, [0])]
