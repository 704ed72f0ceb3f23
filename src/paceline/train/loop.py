"""Training any model on any objective."""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import nn

from paceline.seqpack import Objective, PackedBatch

Model = TypeVar("Model", bound=nn.Module)


@dataclass(frozen=True)
class Schedule:
    """Training ends after `steps` or `seconds`, whichever comes first, with its rate run down."""

    steps: int
    seconds: float = math.inf
    warmup_steps: int = 10
    decay_share: float = 0.7  # the last part of the run, over which the rate falls to zero

    def progress(self, step: int, elapsed: float) -> float:
        return min(max(step / self.steps, elapsed / self.seconds), 1.0)

    def rate_factor(self, step: int, elapsed: float) -> float:
        warmup = min((step + 1) / self.warmup_steps, 1.0)
        return warmup * min((1 - self.progress(step, elapsed)) / self.decay_share, 1.0)


@dataclass(frozen=True)
class Step:
    step: int
    progress: float
    tokens: int
    loss: float
    grad_norm: float  # before clipping
    learning_rate: float  # of the first parameter group
    metrics: dict[str, float]


def train(
    model: Model,
    objective: Objective[Model],
    steps: Iterable[Sequence[PackedBatch]],
    optimizers: Sequence[torch.optim.Optimizer],
    schedule: Schedule,
    max_grad_norm: float = 1.0,
    steps_done: int = 0,
) -> Iterator[Step]:
    """Take one optimizer step for each sequence of microbatches, and yield what it measured.

    A resumed run passes `steps_done`, and `steps` from there on.
    """
    parameters = [p for p in model.parameters() if p.requires_grad]
    device = parameters[0].device
    rates = [(group, group["lr"]) for optimizer in optimizers for group in optimizer.param_groups]
    started, elapsed = time.monotonic(), 0.0
    for index, microbatches in enumerate(steps, steps_done):
        model.zero_grad()
        sums = []
        for batch in microbatches:
            with _mixed_precision(device):
                result = objective(model, batch)
            result.sum_loss.backward()
            values = [result.count, result.sum_loss.detach(), *result.metrics.values()]
            sums.append(torch.stack([value.float() for value in values]))
        totals = torch.stack(sums).sum(0)
        count = totals[0].clamp(min=1)
        torch._foreach_div_([p.grad for p in parameters if p.grad is not None], count)
        norm = nn.utils.clip_grad_norm_(parameters, max_grad_norm)

        # The step's only wait for the device: a bad gradient must never reach the weights.
        grad_norm, tokens, loss, *means = torch.stack(
            [norm, totals[0], *totals[1:] / count]
        ).tolist()
        if not math.isfinite(loss + grad_norm):
            raise FloatingPointError(
                f"Step {index + 1} has loss {loss}, gradient norm {grad_norm}."
            )
        for group, rate in rates:
            group["lr"] = rate * schedule.rate_factor(index, elapsed)
        for optimizer in optimizers:
            optimizer.step()

        elapsed = time.monotonic() - started
        progress = schedule.progress(index + 1, elapsed)
        metrics = dict(zip(result.metrics, means, strict=True))
        yield Step(index + 1, progress, int(tokens), loss, grad_norm, rates[0][0]["lr"], metrics)
        if schedule.progress(index + 1, elapsed + elapsed / (index + 1 - steps_done)) == 1:
            break  # Another step would overrun.
    model.zero_grad()


@torch.no_grad()
def evaluate(model: Model, objective: Objective[Model], batches: Iterable[PackedBatch]) -> float:
    """The mean loss over all that `batches` count, with dropout off."""
    training = model.training
    model.eval()
    try:
        with _mixed_precision(next(model.parameters()).device):
            results = [objective(model, batch) for batch in batches]
    finally:
        model.train(training)
    return float(sum(r.sum_loss.float() for r in results) / sum(r.count for r in results))


def _mixed_precision(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda")
