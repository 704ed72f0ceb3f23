"""Evening out the channels of activations that are rounded, as SmoothQuant does (2211.10438).

No server reads a factor beside a layer, so it is folded into the layer before. Factors are powers
of two, which leave the float model's function exactly as it was.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from paceline.quant.formats import FUSED

# Their norms multiply by a plain weight, and each block adds straight to the residual stream.
PLAIN_TYPES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe")
_MOST = 5  # doublings


def is_plain(model: nn.Module) -> bool:
    return getattr(getattr(model, "config", None), "model_type", None) in PLAIN_TYPES


def _links(model: Any) -> Iterator[tuple[Any, list[Any]]]:
    """A module, and all the layers that read its output."""
    for layer in model.get_decoder().layers if is_plain(model) else ():
        yield layer.input_layernorm, [getattr(layer.self_attn, name) for name in FUSED[0]]
        if hasattr(layer.mlp, "up_proj"):
            yield layer.post_attention_layernorm, [layer.mlp.gate_proj, layer.mlp.up_proj]
            yield layer.mlp.up_proj, [layer.mlp.down_proj]


@torch.no_grad()
def smooth(model: nn.Module, run: Callable[[nn.Module], object], strength: float) -> None:
    """`run` passes data through the model, whose quantizers are off."""
    links, moments = list(_links(model)), dict[nn.Module, Tensor]()

    def note(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        squares = inputs[0].flatten(0, -2).float().square()
        squares /= squares.mean(-1, keepdim=True) + 1e-30  # Each token has scales of its own.
        moments[layer] = moments.get(layer, 0) + squares.square_().sum(0)

    with ExitStack() as hooks:
        for _, readers in links:
            hooks.enter_context(readers[0].register_forward_pre_hook(note))
        if links:
            run(model)
    for _, readers in links:
        columns = torch.cat([reader.weight for reader in readers]).float().square().mean(0)
        doublings = moments[readers[0]].to(columns).log2() / 4 - columns.log2() / 2
        doublings = strength * (doublings - doublings.nanmedian()).nan_to_num(0, 0, 0)
        factors = doublings.round().clamp(-_MOST, _MOST).exp2()
        readers[0].weight_quantizer.register_buffer("_smoothing", factors)
    fold(model)


@torch.no_grad()
def fold(model: nn.Module) -> None:
    """Apply to the original weights the factors that the quantizers record."""
    for source, readers in _links(model):
        if (factors := getattr(readers[0].weight_quantizer, "_smoothing", None)) is not None:
            for parameter in source.parameters(recurse=False):
                parameter.div_(factors.view(-1, *[1] * (parameter.ndim - 1)))
            for reader in readers:
                reader.weight.mul_(factors)
