"""Computing the target's states for a batch that came without them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from paceline.seqpack import PackedBatch, training_states


@torch.no_grad()
def with_states(target: PreTrainedModel, batch: PackedBatch, taps: Sequence[int]) -> PackedBatch:
    """`batch` with the features that a draft trains on, from one packed pass of `target`."""
    return states_for_both(target, batch, taps)[1]


def states_for_both(
    target: PreTrainedModel, batch: PackedBatch, taps: Sequence[int]
) -> tuple[Tensor, PackedBatch]:
    """The final states for `target`'s own loss, and a batch with detached ones for a draft's."""
    with _layer_inputs(target, taps) as inputs:
        final = training_states(target, batch)
    tapped = torch.stack([torch.cat(pieces) for pieces in inputs], 1)
    if batch.prefixes and len(tapped) < len(final):  # Shared starts ran once.
        tapped = tapped[batch.prefixes.source]
    return final, replace(batch, features={"taps": tapped, "final": final.detach()})


@contextmanager
def _layer_inputs(target: PreTrainedModel, taps: Sequence[int]) -> Iterator[list[list[Tensor]]]:
    """`output_hidden_states` would hold every layer's."""

    def keep(pieces: list[Tensor], layer: Any, arguments: tuple[Tensor, ...]) -> None:
        pieces.append(arguments[0][0].detach())

    inputs: list[list[Tensor]] = [[] for _ in taps]
    decoder: Any = target.get_decoder()
    with ExitStack() as hooks:
        for tap, pieces in zip(taps, inputs, strict=True):
            layer = [*decoder.layers, decoder.norm][tap]
            hooks.enter_context(layer.register_forward_pre_hook(partial(keep, pieces)))
        yield inputs
