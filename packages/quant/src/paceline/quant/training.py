"""Training a quantized model: what is learned, and distillation from the original."""

from typing import Any

import torch
from torch import Tensor, nn

from paceline.quant.layers import slots
from paceline.quant.reference import Reference, own_state
from paceline.quant.weights import Rounding, unit_of
from paceline.seqpack import Head, ObjectiveResult, PackedBatch, linear_kl, scoring_states

TEACHER = "teacher"  # the feature of a batch that holds the original's final states
_SIZES = {"_gain": 1.0, "_left": 1.0, "_right": 0.02}


class Distillation:
    """An objective: KL(original || quantized) over the scored tokens.

    Make it before `train_all_weights`, and after the other ways to choose what trains. It copies
    only the model's own parameters that need gradients, so frozen weights serve both sides.
    """

    def __init__(self, model: nn.Module, full_weights: bool = False) -> None:
        changing = [n for n, x in own_state(model).items() if full_weights or x.requires_grad]
        self.reference = Reference(model, changing)
        head = Head.of(model)  # type: ignore[arg-type]
        kept = {id(tensor): value for tensor, value in self.reference.values}
        weight, bias = kept.get(id(head.weight), head.weight), kept.get(id(head.bias), head.bias)
        self.head = Head(weight, bias, head.scale, head.softcap)

    @torch.no_grad()
    def teacher_states(self, batch: PackedBatch) -> Tensor:
        if TEACHER in batch.features:
            return batch.features[TEACHER][batch.scored - 1]
        # Autocast would keep its casts of the original's parameters, and hand them to the student.
        with self.reference.swapped_in():
            states = scoring_states(self.reference.model, batch)
        torch.clear_autocast_cache()
        return states

    def __call__(self, model: Any, batch: PackedBatch) -> ObjectiveResult:
        teacher = self.teacher_states(batch)
        loss, agrees = linear_kl(scoring_states(model, batch), Head.of(model), teacher, self.head)
        count = batch.scored.new_full((), len(batch.scored))
        return ObjectiveResult(loss, count, {"top1_agreement": agrees.sum()})


def train_scales(model: nn.Module) -> None:
    """Freeze all but the norms, the biases and, in the integer formats, a factor on each scale."""
    for parameter in own_state(model).values():
        if isinstance(parameter, nn.Parameter):
            parameter.requires_grad_(parameter.ndim == 1)
            parameter.data = parameter.data.float() if parameter.ndim == 1 else parameter.data
    for slot in slots(model):
        if unit_of(slot.quantizer) is None:
            shape = *Rounding.of(slot.quantizer).grouped(slot.weight).shape[:-1], 1
            slot.quantizer._gain = nn.Parameter(slot.weight.new_zeros(shape, dtype=torch.float32))


def train_deltas(model: nn.Module, rank: int, scale: float = 1.0) -> None:
    """Add a trained product of this rank to each weight, before it is rounded."""
    for slot in slots(model):
        (rows, columns), device = slot.weight.shape, slot.weight.device
        right = torch.randn(rank, columns) * scale / (3 * columns) ** 0.5
        slot.quantizer._left = nn.Parameter(torch.zeros(rows, rank, device=device))
        slot.quantizer._right = nn.Parameter(right.to(device))


@torch.no_grad()
def train_all_weights(model: nn.Module) -> None:
    """Quantization-aware training of every parameter. Fitted weights take the originals' place."""
    for slot in slots(model):
        if (codes := getattr(slot.quantizer, "_codes", None)) is not None:
            rounding = Rounding.of(slot.quantizer)
            steps = rounding.grouped(codes).float() / rounding.format.weights.fineness
            slot.weight.copy_((steps * slot.quantizer._scales).flatten(-2))
            del slot.quantizer._codes
    model.requires_grad_(True)


def freeze_floats(model: nn.Module) -> None:
    """Leave only the quantized matrices to train.

    A checkpoint in half precision rounds small changes to the other parameters away.
    """
    quantized = {id(slot.parameter) for slot in slots(model)}
    for parameter in own_state(model).values():
        if id(parameter) not in quantized:
            parameter.requires_grad_(False)


def parameter_groups(model: nn.Module, rate: float) -> list[dict[str, Any]]:
    """For Adam, where `rate` is the share of its own size by which a tensor moves in a step."""
    rates: dict[float, list[Tensor]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            size = _SIZES.get(name.rpartition(".")[2])
            if size is None:  # To the nearest power of two, so that there are few groups.
                size = float(
                    parameter.detach().abs().median().clamp(min=1e-3).log2().round().exp2()
                )
            rates.setdefault(rate * size, []).append(parameter)
    return [{"params": parameters, "lr": lr} for lr, parameters in rates.items()]


def optimizer_for(model: nn.Module, rate: float | None = None) -> torch.optim.Optimizer:
    return torch.optim.Adam(parameter_groups(model, rate or 3e-4), betas=(0.9, 0.99), fused=True)
