"""Finding a model's quantizers, and the weights that they belong to."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn

from paceline.quant.formats import FUSED


class Slot(NamedTuple):
    """One matrix, which is a parameter or one expert's part of it."""

    layer: str  # the name of a linear layer, or of a layer's experts
    parameter: Tensor
    expert: int | None
    quantizer: Any
    input_quantizer: Any

    @property
    def weight(self) -> Tensor:
        return self.parameter if self.expert is None else self.parameter[self.expert]


def tensor_quantizers(model: nn.Module) -> dict[str, Any]:
    """ModelOpt's quantizers by name, switched on or not. Importing their class takes seconds."""
    return {name: m for name, m in model.named_modules() if hasattr(type(m), "load_calib_amax")}


def enabled_quantizers(model: nn.Module) -> dict[str, Any]:
    return {name: q for name, q in tensor_quantizers(model).items() if q.is_enabled}


def is_quantized(model: nn.Module) -> bool:
    return bool(tensor_quantizers(model))


def slots(model: nn.Module, enabled: bool = True) -> Iterator[Slot]:
    """Each matrix whose quantizer is switched on, or else each that has one."""
    for layer, module in model.named_modules():
        for name, parameter in module.named_parameters(recurse=False):
            prefix = "" if name == "weight" else f"{name}_"
            inputs = getattr(module, f"{prefix}input_quantizer", None)
            found: Any = enumerate(getattr(module, f"{prefix}weight_quantizers", ()))
            if hasattr(module, f"{prefix}weight_quantizer"):
                found = [(None, getattr(module, f"{prefix}weight_quantizer"))]
            for expert, quantizer in found:
                if not enabled or quantizer.is_enabled:
                    yield Slot(layer, parameter, expert, quantizer, inputs)


def fused_group(layer: str) -> str:
    """One name for the layers that a server multiplies as one.

    >>> fused_group("layers.0.mlp.up_proj"), fused_group("layers.0.mlp.down_proj")
    ('layers.0.mlp.{gate_proj,up_proj}', 'layers.0.mlp.down_proj')
    """
    parent, _, leaf = layer.rpartition(".")
    return next((f"{parent}.{{{','.join(names)}}}" for names in FUSED if leaf in names), layer)


def fused_slots(model: nn.Module, enabled: bool = True) -> dict[str, list[Slot]]:
    groups: dict[str, list[Slot]] = {}
    for slot in slots(model, enabled):
        groups.setdefault(fused_group(slot.layer), []).append(slot)
    return groups


def group_quantizers(group: list[Slot]) -> list[Any]:
    """Those of its weights and inputs that are switched on."""
    both = (q for slot in group for q in (slot.quantizer, slot.input_quantizer))
    return [q for q in dict.fromkeys(both) if q is not None and q.is_enabled]


@contextmanager
def switched_off(quantizers: Any) -> Iterator[None]:
    """Those that were off before stay off after."""
    were_on = [quantizer for quantizer in quantizers if quantizer.is_enabled]
    try:
        for quantizer in were_on:
            quantizer.disable()
        yield
    finally:
        for quantizer in were_on:
            quantizer.enable()


def layers_in_floats(model: nn.Module, layers: Iterable[str]) -> AbstractContextManager[None]:
    """In this context the layers, named as by `fused_group`, run and export unquantized."""
    groups = fused_slots(model)
    return switched_off([q for layer in layers for q in group_quantizers(groups[layer])])
