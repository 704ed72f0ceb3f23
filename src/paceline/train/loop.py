"""Training any model on any objective."""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch

from paceline.seqpack import Objective, PackedBatch
from paceline.train.step import Model, backward_step, mixed_precision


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
    seconds: float  # making its batches included

    @property
    def figures(self) -> dict[str, float]:
        """What every run logs."""
        logged = {name: getattr(self, name) for name in ("loss", "learning_rate", "grad_norm")}
        return logged | {"tokens": self.tokens, "tokens_per_second": self.tokens / self.seconds}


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
    rates = [(group, group["lr"]) for optimizer in optimizers for group in optimizer.param_groups]
    started = began = time.monotonic()
    elapsed = 0.0
    for index, microbatches in enumerate(steps, steps_done):
        figures = backward_step(model, objective, microbatches, max_grad_norm)
        # The step's only wait for the device: a bad gradient must never reach the weights.
        metrics = dict(zip(figures, torch.stack([*figures.values()]).tolist(), strict=True))
        tokens, loss, grad_norm = (metrics.pop(name) for name in ("tokens", "loss", "grad_norm"))
        if not math.isfinite(loss + grad_norm + metrics.get("draft_grad_norm", 0)):
            raise FloatingPointError(
                f"Step {index + 1} has loss {loss}, gradient norm {grad_norm}."
            )
        for group, rate in rates:
            group["lr"] = rate * schedule.rate_factor(index, elapsed)
        for optimizer in optimizers:
            optimizer.step()

        elapsed = time.monotonic() - started
        progress = schedule.progress(index + 1, elapsed)
        rate, seconds = rates[0][0]["lr"], started + elapsed - began
        yield Step(index + 1, progress, int(tokens), loss, grad_norm, rate, metrics, seconds)
        began = time.monotonic()
        another = seconds if index > steps_done else 0  # The first step may have compiled.
        if schedule.progress(index + 1, elapsed + another) == 1:
            break  # Another step would overrun.
    model.zero_grad()


@torch.no_grad()
def evaluate(model: Model, objective: Objective[Model], batches: Iterable[PackedBatch]) -> float:
    """The mean loss over all that `batches` count, with dropout off."""
    training = model.training
    model.eval()
    try:
        with mixed_precision(next(model.parameters()).device):
            results = [objective(model, batch) for batch in batches]
    finally:
        model.train(training)
    return float(sum(r.sum_loss.float() for r in results) / sum(r.count for r in results))
