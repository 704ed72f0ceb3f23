"""What takes the place of a target's decoder layers, to give each its part of the cache."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor, nn

from paceline.specdecode.compilation import Compilable


@dataclass
class PassState:
    caches: Sequence[Tensor]
    places: Tensor
    tapped: dict[int, Tensor | None] = field(default_factory=dict)  # by the layer that reads it

    def note(self, index: int, hidden: Tensor) -> Tensor:
        if index in self.tapped:
            self.tapped[index] = hidden
        return hidden


class Plain(nn.Module):
    """One layer, with all that its model passes to it."""

    def __init__(self, layer: nn.Module, index: int) -> None:
        super().__init__()
        self.layer, self.index = layer, index

    def forward(self, hidden: Tensor, *others: Any, state: PassState, **options: Any) -> Tensor:
        options |= {"cache": state.caches[self.index], "places": state.places}
        hidden = self.layer(state.note(self.index, hidden), *others, **options)
        return state.note(self.index + 1, hidden)


class TensorsOnly(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(
        self, hidden: Tensor, cos: Tensor, sin: Tensor, cache: Tensor, places: Tensor
    ) -> tuple[Tensor]:
        return (self.layer(hidden, position_embeddings=(cos, sin), cache=cache, places=places),)


class Run(nn.Module):
    """Consecutive layers of one kind, from the layer `first` on. A CPU runs them in one call."""

    def __init__(self, layers: Sequence[Compilable], first: int) -> None:
        super().__init__()
        self.layers, self.indices = layers, range(first, first + len(layers))
        self.addresses = np.array([layer.addresses + [0] * 6 for layer in layers])

    def forward(self, hidden: Tensor, *, state: PassState, **options: Any) -> Tensor:
        (cos, sin), places = options["position_embeddings"], state.places
        caches = state.caches[self.indices.start : self.indices.stop]
        state.note(self.indices.start, hidden)
        if (recording := self.layers[0].recording([hidden, cos, sin, caches[0], places])) is None:
            for index, layer, cache in zip(self.indices, self.layers, caches, strict=True):
                hidden = state.note(index + 1, layer(hidden, cos, sin, cache, places)[0])
            return hidden
        turns = hidden.new_empty(2, *hidden.shape).unbind()
        results = [
            state.note(i + 1, hidden.new_empty(hidden.shape))
            if i + 1 in state.tapped
            else turns[i % 2]
            for i in self.indices
        ]
        chain, columns = [x.data_ptr() for x in (hidden, *results)], self.addresses.T[-6:]
        columns[0], columns[3], columns[5] = chain[:-1], [x.data_ptr() for x in caches], chain[1:]
        columns[1], columns[2], columns[4] = cos.data_ptr(), sin.data_ptr(), places.data_ptr()
        recording(self.addresses)
        return results[-1]
