"""Which layers' rounding costs the most.

Scale a layer's rounding error by a factor. The KL is close to quadratic in these factors, so its
derivatives by them add up to twice the KL, and one backward pass gives each layer's share.
"""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from paceline.quant.layers import fused_slots, group_quantizers
from paceline.quant.training import Distillation
from paceline.seqpack import Head, PackedBatch, final_states, linear_kl


@dataclass(frozen=True)
class Sensitivity:
    layer: str  # one, or those that a server fuses
    share: float  # of the KL that the weights and activations cause
    parameters: int
    separable: bool  # A checkpoint cannot hold only some layers' experts in floats.


class _RunAgain(nn.Module):
    """transformers' own checkpointing skips a layer's hooks, which `layer_by_layer` needs."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, *arguments: Any, **options: Any) -> Any:
        return checkpoint(self.layer, *arguments, use_reentrant=False, **options)


def sensitivities(
    model: Any, objective: Distillation, batches: Iterable[PackedBatch]
) -> list[Sensitivity]:
    """The worst first. Decoder layers are run again in the backward pass, to save memory."""
    groups = fused_slots(model)
    factors = torch.ones(len(groups), device=model.device, requires_grad=True)
    totals = torch.zeros_like(factors)

    def scaled(index: int, quantizer: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor | None:
        if not quantizer.is_enabled:
            return None
        return output + (factors[index] - 1) * (output - inputs[0]).detach().to(output.dtype)

    with ExitStack() as stack, torch.enable_grad():
        for index, group in enumerate(groups.values()):
            for quantizer in group_quantizers(group):
                stack.enter_context(quantizer.register_forward_hook(partial(scaled, index)))
        layers = model.get_decoder().layers
        for index, layer in enumerate(layers):
            stack.callback(layers.__setitem__, index, layer)
            layers[index] = _RunAgain(layer)
        for batch in batches:
            teacher = objective.teacher_states(batch)
            states = final_states(model, batch)[batch.scored - 1]
            loss, _ = linear_kl(states, Head.of(model), teacher, objective.head)
            totals += torch.autograd.grad(loss, factors)[0]
    shares = totals.clamp(min=0) / totals.clamp(min=0).sum().clamp(min=1e-30)
    found = [
        Sensitivity(
            name, share, sum(slot.weight.numel() for slot in group), group[0].expert is None
        )
        for (name, group), share in zip(groups.items(), shares.tolist(), strict=True)
    ]
    return sorted(found, key=lambda layer: -layer.share)


def costliest(layers: list[Sensitivity], share: float, most: float) -> list[str]:
    """Small layers that cause that `share` of the KL, up to `most` of the quantized weights."""
    kept, room = [], most * sum(layer.parameters for layer in layers)
    for layer in sorted(layers, key=lambda layer: -layer.share / layer.parameters):
        if share > 0 and layer.separable and layer.parameters <= room:
            kept.append(layer.layer)
            room, share = room - layer.parameters, share - layer.share
    return kept
