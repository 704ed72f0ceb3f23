"""Dividing a run's time between its stages."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from paceline.pipelines.machine import Throughput, has_compiler
from paceline.pipelines.source import Source
from paceline.seqpack import InputError
from paceline.specdecode import compute_dtype

# Seconds on two cores with nothing cached, rounded up.
_FIRST_USE = 25  # importing ModelOpt, and building the CPU kernels
_FIRST_COMPILE, _LATER_COMPILE = 22, 18
_REPORT = 8  # drawing it, and leaving Python

_FEWEST_TOKENS = 4000  # A draft learns nothing from fewer.
_MEASURING_SHARE = 0.1
_MARGIN = 0.01  # of the budget


@dataclass(frozen=True)
class Costs:
    """Rough seconds for one model's work on one device. They size the work, and clocks end it."""

    load: float  # reading the weights, and laying them out
    batched_token: float  # a token in a large batch
    lone_token: float  # a token from transformers at batch 1

    @classmethod
    def estimate(cls, source: Source, device: torch.device) -> "Costs":
        speed, size = Throughput.measure(device), source.parameters
        read = size * compute_dtype(device).itemsize / speed.bytes_per_second
        return cls(
            load=size / (1e8 if device.type == "cpu" else 4e8),  # A GPU's host has more cores.
            batched_token=3 * size / speed.flops,
            lone_token=2.5 * read + 5e-4 * source.config.num_hidden_layers,
        )

    def measured_prompt(self, tokens: float) -> float:
        """Everything that is timed reads the prompt, and so do both sides of the KL."""
        return 10 * tokens * self.batched_token


class Budget:
    """A clock that runs down from `seconds`, with time set aside for the stages still to come."""

    def __init__(self, seconds: float, started: float | None = None) -> None:
        if not 0 < seconds < math.inf:
            raise InputError(f"The budget is {seconds} seconds. It must be above zero, and finite.")
        self.seconds = seconds
        self.started = time.monotonic() if started is None else started

    @property
    def spent(self) -> float:
        return time.monotonic() - self.started

    @contextmanager
    def paused(self) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        finally:
            self.started += time.monotonic() - began

    def allot(self, costs: Costs, prompt_tokens: float, name: str) -> "Allotment":
        """Refuse a budget that leaves no time to train. Compile if a quarter of it will do."""
        loading = 2 * costs.load
        measuring = 5 + 150 * costs.lone_token + costs.measured_prompt(prompt_tokens)
        learning = 8 + 2 * (_FEWEST_TOKENS + prompt_tokens) * costs.batched_token
        least = self.spent + _FIRST_USE + 3 * loading + learning + measuring + _REPORT
        if self.seconds < least:
            raise InputError(
                f"A budget of {self.seconds:g}s is too short to train a draft for {name} on this "
                f"machine. Give --budget {math.ceil(least * 1.1 / 60)}m at least, and more for a "
                "good draft."
            )
        compiling = _FIRST_COMPILE + _LATER_COMPILE
        compiled = has_compiler() and compiling <= min(self.seconds / 4, self.seconds - least)
        spare = self.seconds - least - compiled * compiling
        measuring += min(spare * _MEASURING_SHARE, 300)
        return Allotment(self, costs, compiled, measuring, loading + compiled * _LATER_COMPILE)


@dataclass(frozen=True)
class Allotment:
    budget: Budget
    costs: Costs
    compiled: bool
    measuring: float
    reloading: float

    @property
    def deadline(self) -> float:
        """When measuring must end, on `time.monotonic`'s clock."""
        return self.budget.started + self.budget.seconds * (1 - _MARGIN) - _REPORT

    @property
    def for_measuring(self) -> float:
        """What is left now, if only measuring and the report remain."""
        return max(self.deadline - time.monotonic() - self.reloading, 1.0)

    @property
    def for_learning(self) -> float:
        """What is left now for writing prompts, answering and training."""
        return max(self.for_measuring - self.measuring, 1.0)
