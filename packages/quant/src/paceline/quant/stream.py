"""A quantized model's weights, one tensor at a time: as a checkpoint holds them, or as floats."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Literal

import torch
from torch import Tensor, nn

from paceline.quant.grids import E2M1, FP8, INT4
from paceline.quant.layers import Slot, slots
from paceline.quant.packing import pack_e2m1, pack_int4, pack_int8
from paceline.quant.placing import WEIGHT_BACKEND, cache_quantizers
from paceline.quant.quantizers import quantizer_stats
from paceline.quant.reference import own_state
from paceline.quant.weights import Rounding, levels_and_scales, unit_of
from paceline.seqpack import InputError

Layout = Literal["compressed-tensors", "modelopt"]
Named = Iterator[tuple[str, Tensor]]


def slots_by_parameter(model: nn.Module) -> dict[int, list[Slot]]:
    """By `id`: a name would miss fused experts and tied weights."""
    found: dict[int, list[Slot]] = {}
    for slot in slots(model):
        found.setdefault(id(slot.parameter), []).append(slot)
    return found


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, AttributeError) as error:
        raise RuntimeError(f"Cannot quantize {name}: {error}") from error


@torch.no_grad()
def fold(name: str, parameter: Tensor, own: list[Slot]) -> Tensor:
    """`parameter` as its layer computes with it."""
    with _naming(name):
        if not own or own[0].expert is None:
            return (own[0].quantizer(parameter) if own else parameter).detach()
        folded = parameter.detach().clone()
        for slot in own:
            folded[slot.expert] = slot.quantizer(slot.weight)
        return folded


def folded_weights(model: nn.Module) -> Named:
    """Yield `(name, floats)` for an engine that runs unquantized, and then the KV cache's scales.

    Each is made when it is read. Tied weights come once, under their first name.
    """
    quantizer_stats(model)
    found = slots_by_parameter(model)
    for name, tensor in own_state(model).items():
        yield name, fold(name, tensor, found.get(id(tensor), []))
    yield from cache_scales(model)


def cache_scales(model: nn.Module, layout: Layout = "compressed-tensors") -> Named:
    for name, quantizer in cache_quantizers(model).items():
        if quantizer.is_enabled:
            attention, side = name.rpartition(".")[0], name.rpartition(".")[2][0]
            inner = f"{side}_proj." if layout == "modelopt" else ""
            yield f"{attention}.{inner}{side}_scale", quantizer.amax.float().reshape(1) / 448


def stored_layers(slot: Slot, name: str) -> list[tuple[str, slice]]:
    """The layers that a checkpoint has for a slot of the parameter `name`, with their rows."""
    if slot.expert is None:
        return [(slot.layer, slice(None))]
    expert, half = f"{slot.layer}.{slot.expert}", len(slot.weight) // 2
    if name.endswith("gate_up_proj"):
        return [(f"{expert}.gate_proj", slice(half)), (f"{expert}.up_proj", slice(half, None))]
    return [(f"{expert}.{name.rpartition('.')[2]}", slice(None))]


def rounding_of(found: Iterable[Slot]) -> Rounding:
    """The one format of these slots."""
    roundings = set()
    for slot in found:
        if slot.quantizer.backend != WEIGHT_BACKEND:
            raise InputError(f"{slot.layer} was not quantized by Paceline, which cannot export it.")
        roundings.add(Rounding.of(slot.quantizer))
    if len(roundings) != 1:
        raise InputError(f"The model has {len(roundings)} formats, and a checkpoint takes one.")
    return roundings.pop()


@torch.no_grad()
def compressed_weights(model: nn.Module, layout: Layout = "compressed-tensors") -> Named:
    """Yield `(Hugging Face name, tensor)` as a checkpoint holds them, experts one by one."""
    quantizer_stats(model)
    found, rounding = slots_by_parameter(model), rounding_of(slots(model))
    if layout == "modelopt" and not rounding.format.span:
        raise InputError(f"ModelOpt's layout is for fp8 and nvfp4, not {rounding.format.name}.")
    for name, tensor in own_state(model).items():
        if id(tensor) not in found:
            yield name, tensor.detach().to(rounding.dtype if tensor.is_floating_point() else None)
        for slot in found.get(id(tensor), ()):
            with _naming(name):
                parts = _compressed(slot, name, rounding, layout)
            while parts:
                yield parts.pop(0)
    yield from cache_scales(model, layout)


def _compressed(
    slot: Slot, name: str, rounding: Rounding, layout: Layout
) -> list[tuple[str, Tensor]]:
    levels, scales = levels_and_scales(slot.weight, slot.quantizer)
    if not (levels.sum() + scales.sum()).isfinite():
        raise ValueError("it holds NaN or infinity.")
    return [
        (f"{layer}.{key}", value.contiguous())
        for layer, rows in stored_layers(slot, name)
        for key, value in _fields(
            levels[rows].flatten(1), scales[rows, :, 0], slot, rounding, layout
        ).items()
    ]


def _fields(
    levels: Tensor, scales: Tensor, slot: Slot, rounding: Rounding, layout: Layout
) -> dict[str, Tensor]:
    format, unit = rounding.format, unit_of(slot.quantizer)
    if unit is None:
        fields = {"weight_scale": scales.to(rounding.dtype, copy=True)}
        if format.activations:
            return fields | {"weight": levels.to(torch.int8)}
        packed = (pack_int4 if format.weights is INT4 else pack_int8)(levels.to(torch.int8))
        return fields | {"weight_packed": packed, "weight_shape": torch.tensor(levels.shape)}
    units = torch.stack([unit, unit_of(slot.input_quantizer)])  # type: ignore[list-item]
    if format.weights is not E2M1:
        fields, names = {"weight": levels.to(FP8)}, ("weight_scale", "input_scale")
    else:
        fields = {"weight_scale": (scales / unit).to(FP8)}
        if layout == "modelopt":
            fields["weight"], names = pack_e2m1(levels), ("weight_scale_2", "input_scale")
        else:
            fields["weight_packed"], units = pack_e2m1(levels), 1 / units
            names = "weight_global_scale", "input_global_scale"
    shape = () if layout == "modelopt" else (1,)
    return fields | {n: x.reshape(shape).clone() for n, x in zip(names, units, strict=True)}
