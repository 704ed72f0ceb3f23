"""Choosing each layer's levels so that the model so far matches the original, in one pass.

The calibration text runs as one row. Before a decoder layer runs, it runs unquantized on the
original's states. Each of its matrices is then fitted at the moment that its input arrives.
"""

import copy
from collections.abc import Callable, MutableMapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from paceline.quant.feedback import damped, round_with_feedback
from paceline.quant.layers import Slot, fused_slots, switched_off, tensor_quantizers
from paceline.quant.quantizers import quantizer_stats, set_range
from paceline.quant.regression import Inputs, regress
from paceline.quant.smoothing import is_plain
from paceline.quant.weights import Rounding, unit_of
from paceline.seqpack import InputError, PackedBatch, final_states, packing_obstacle

_SINK_WEIGHT = 5
_EXPERT_NUMBERS = 2**28  # of the Hessians that are held at once


@torch.no_grad()
def fit(
    model: Any, batch: PackedBatch, on_progress: Callable[[float], object] = lambda done: None
) -> None:
    """Replace plain rounding in a quantized transformers model. Its float weights do not change.

    Give it tens of thousands of tokens. It holds one layer's activations for all of them.
    """
    if obstacle := packing_obstacle(model):
        raise InputError(f"This {model.config.model_type} model cannot be fitted: {obstacle}.")
    layers, run = model.get_decoder().layers, _Pass(batch, is_plain(model))
    with ExitStack() as hooks:
        for number, layer in enumerate(layers, 1):
            hooks.enter_context(layer.register_forward_pre_hook(run.enter, with_kwargs=True))
            done = number / len(layers)
            hooks.enter_context(
                layer.register_forward_hook(lambda *_, d=done: _tell(on_progress, d))
            )
        hooks.callback(run.hooks.close)
        final_states(model, batch)
    quantizer_stats(model)


def _tell(on_progress: Callable[[float], object], done: float) -> None:
    on_progress(done)  # What a hook returns would replace the layer's output.


class _Pass:
    def __init__(self, batch: PackedBatch, plain: bool) -> None:
        self.plain, self.hooks = plain, ExitStack()
        self.repeats = None if batch.prefixes is None else batch.prefixes.source.bincount()
        self.original: Tensor | None = None  # the original's states, after the layer at hand
        self.seen: dict[nn.Module, Tensor] = {}  # the original's inputs within that layer
        self.shared: dict[int, Any] = {}  # its own copy of what layers hand to later ones
        self.gap: Tensor | None = None

    def enter(self, layer: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        self.hooks.close()
        hidden, *others = arguments
        before = hidden if self.original is None else self.original
        groups = {layer.get_submodule(g[0].layer): g for g in fused_slots(layer).values()}
        watched = [*groups, *([layer.post_attention_layernorm] if self.plain else [])]
        own = {
            name: self.shared.setdefault(id(value), copy.copy(value))
            for name, value in options.items()
            if isinstance(value, MutableMapping)
        }
        with ExitStack() as stack, switched_off(tensor_quantizers(layer).values()):
            for module in watched:
                stack.enter_context(module.register_forward_pre_hook(self._note))
            self.original = layer.forward(before, *others, **options | own)

        # A token with huge states is one that all others attend to, so its keys count for more.
        sizes = before.flatten(0, -2).float().norm(dim=-1, keepdim=True)
        counts = 1.0 if self.repeats is None else self.repeats[:, None].sqrt()
        self.weights = (sizes / sizes.median()).clamp(1, _SINK_WEIGHT) * counts
        after = self.original.flatten(0, -2).float().norm(dim=-1, keepdim=True)
        self.writing_weights = self.weights / (after / after.median()).clamp(min=1)
        if self.plain:
            self.gap = (before - hidden).flatten(0, -2)
            self.hooks.enter_context(watched[-1].register_forward_pre_hook(self._note_gap))
        for module, group in groups.items():
            fitter = self._fit_linear if group[0].expert is None else self._fit_experts
            self.hooks.enter_context(module.register_forward_pre_hook(partial(fitter, group)))

    def _note(self, module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self.seen[module] = inputs[0].flatten(0, -2)

    def _note_gap(self, module: nn.Module, inputs: tuple[Tensor]) -> None:
        self.gap = self.seen.pop(module) - inputs[0].flatten(0, -2)

    def _fit_linear(self, group: list[Slot], module: nn.Module, inputs: tuple[Tensor]) -> None:
        x = _as_read(inputs[0].flatten(0, -2), group)
        writes = self.plain and group[0].layer.endswith(("o_proj", "down_proj"))
        gap, weights = (self.gap, self.writing_weights) if writes else (None, self.weights)
        weight = torch.cat([slot.weight for slot in group]).float()
        weight, hessian = regress(weight, Inputs(x, self.seen.pop(module), gap, weights))
        quantizer, sizes = group[0].quantizer, [len(slot.weight) for slot in group]
        codes, scales = round_with_feedback(
            weight, hessian, Rounding.of(quantizer), unit_of(quantizer)
        )
        _store(group, codes.split(sizes), scales.split(sizes))

    def _fit_experts(self, group: list[Slot], experts: Any, inputs: tuple[Tensor, ...]) -> None:
        """An expert sees few tokens, and other ones than in the original: it is only rounded."""
        (hidden, chosen, shares), count = inputs, len(group) // 2
        x, ups, downs = _as_read(hidden, group[:count]).float(), group[:count], group[count:]
        width = max(x.shape[1], downs[0].weight.shape[1])
        for part in torch.arange(count).split(max(_EXPERT_NUMBERS // width**2, 1)):
            hessians: Any = []
            for expert in part.tolist():
                tokens, place = (chosen == expert).nonzero(as_tuple=True)
                gate, up = F.linear(x[tokens], ups[expert].weight.float()).chunk(2, -1)
                inner = _as_read(experts.act_fn(gate) * up, downs)
                share = shares[tokens, place, None]
                hessians.append([_few_token_hessian(h * share) for h in (x[tokens], inner)])
            for side, stacked in zip((ups, downs), zip(*hessians, strict=True), strict=True):
                members = [side[expert] for expert in part]
                units: Any = [unit_of(slot.quantizer) for slot in members]
                unit = None if units[0] is None else torch.stack(units)[:, None, None]
                weight = torch.stack([slot.weight for slot in members]).float()
                rounding = Rounding.of(members[0].quantizer)
                _store(members, *round_with_feedback(weight, torch.stack(stacked), rounding, unit))


def _few_token_hessian(x: Tensor) -> Tensor:
    """With no tokens it is diagonal, which gives plain rounding with a searched scale."""
    return damped(x.T @ x, 0.02 + x.shape[1] / (len(x) + 1) / 4)


def _as_read(x: Tensor, group: list[Slot]) -> Tensor:
    """Rounded as the group's input, whose range grows to hold it."""
    quantizers = list(dict.fromkeys(slot.input_quantizer for slot in group))
    static = len(x) and quantizers[0].is_enabled and unit_of(quantizers[0]) is not None
    if static and (largest := torch.linalg.vector_norm(x, torch.inf)) > quantizers[0].amax / 1.5:
        set_range(quantizers, largest)
    return quantizers[0](x)


def _store(group: list[Slot], codes: Any, scales: Any) -> None:
    for slot, own_codes, own_scales in zip(group, codes, scales, strict=True):
        slot.quantizer.register_buffer("_codes", own_codes.clone())
        slot.quantizer.register_buffer("_scales", own_scales.contiguous().clone())
