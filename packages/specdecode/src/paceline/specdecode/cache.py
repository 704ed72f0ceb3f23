"""The static key-value cache, and where a pass's tokens go in it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from paceline.specdecode.kernels.tile import COLUMNS


def cache_shapes(config: PreTrainedConfig, slots: int, length: int) -> list[tuple[int, ...]]:
    """Each layer's `[2, slots, kv heads, length, head size]`, with the length in whole tiles."""
    shapes: list[tuple[int, ...]] = []
    for index in range(config.num_hidden_layers):
        layer = config.per_layer_config[index]
        size = getattr(layer, "head_dim", None) or layer.hidden_size // layer.num_attention_heads
        shapes.append((2, slots, layer.num_key_value_heads, -(-length // COLUMNS) * COLUMNS, size))
    return shapes


@dataclass(frozen=True)
class Span:
    """Equally many consecutive tokens from each of several sequences."""

    places: Tensor  # [sequences, 2]: the cache slot, and the position of the first token
    length: int

    @classmethod
    def at(cls, places: Sequence[tuple[int, int]], length: int, device: torch.device) -> "Span":
        return cls(torch.tensor(places, device=device), length)

    @property
    def positions(self) -> Tensor:
        """`[sequences * length]`."""
        return (self.places[:, 1:] + torch.arange(self.length, device=self.places.device)).flatten()


def example_inputs(
    config: PreTrainedConfig, device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, list[tuple[Tensor, list[int]]]]:
    """To compile with: positions, then a layer's cache and places with their varying dims."""
    # The varying sizes all differ, or the compiler would tie them together.
    span = Span.at([(0, 0), (1, 0), (2, 0)], length=2, device=device)
    cache = torch.zeros(cache_shapes(config, slots=5, length=1)[0], device=device, dtype=dtype)
    return span.positions, [(cache, [1, 3]), (span.places, [0])]
