"""Dividing a run's time between its stages."""

import logging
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
_VLLM_START, _VLLM_STARTS = 75, 5  # each compiles anew: four lengths, and the original
_REPORT = 8  # drawing it, and leaving Python

_FEWEST_TOKENS = 4000  # A draft learns nothing from fewer.
_MEASURING_SHARE = 0.1
_MARGIN = 0.01  # of the budget

# With no budget: time to write one answer token for this many of the target's parameters.
_PARAMETERS_A_TOKEN = 1000
_DEFAULT_MINUTES = 4, 240
_REFRESH_SHARE = 0.2
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Costs:
    """Rough seconds for one model's work on one device. They size the work, and clocks end it."""

    load: float  # reading the weights, and laying them out
    batched_token: float  # a token in a large batch
    lone_token: float  # a token from transformers at batch 1
    parameters: int
    first_step: float  # compiling a draft's training step
    rounding: float = 0  # the part of fitting that does not grow with its tokens
    fitted_token: float = 0
    vllm_start: float = 0  # where vLLM is the engine

    @classmethod
    def estimate(cls, source: Source, device: torch.device, vllm: bool = False) -> "Costs":
        speed, size = Throughput.measure(device), source.parameters
        read = size * compute_dtype(device).itemsize / speed.bytes_per_second
        return cls(
            load=size / (1e8 if device.type == "cpu" else 4e8),  # A GPU's host has more cores.
            batched_token=3 * size / speed.flops,
            lone_token=2.5 * read + 5e-4 * source.config.get_text_config().num_hidden_layers,
            parameters=size,
            first_step=120 * (device.type == "cuda"),
            rounding=size / (8e6 if device.type == "cpu" else 1e8),
            # Half of its products are float32, which a GPU does many times more slowly.
            fitted_token=(9 if device.type == "cpu" else 40) * size / speed.flops,
            vllm_start=vllm * (_VLLM_START + size / 4e8),
        )

    @property
    def trained_token(self) -> float:
        """In distillation."""
        return 3 * self.batched_token

    @property
    def quantizing(self) -> float:
        """At the least: loading and exporting, and a dozen passes over the held-out text."""
        return 4 * self.load + 3000 * self.batched_token

    def measured_prompt(self, tokens: float) -> float:
        """Everything that is timed reads the prompt, and so do both sides of the KL."""
        return 10 * tokens * self.batched_token

    def least_measuring(self, prompt_tokens: float) -> float:
        return 5 + 150 * self.lone_token + self.measured_prompt(prompt_tokens)


class Budget:
    """A clock that runs down from `seconds`, with time set aside for the stages still to come."""

    def __init__(self, seconds: float | None, started: float | None = None) -> None:
        """With no `seconds`, `settle` picks them."""
        if seconds is not None and not 0 < seconds < math.inf:
            raise InputError(f"The budget is {seconds} seconds. It must be above zero, and finite.")
        self.seconds = seconds or 0.0
        self.started = time.monotonic() if started is None else started

    def settle(self, costs: Costs, refresh: bool) -> None:
        if self.seconds:
            return
        tokens = costs.parameters / _PARAMETERS_A_TOKEN * (_REFRESH_SHARE if refresh else 1)
        # A GPU's batch of answers is bound by the passes, not by their arithmetic.
        answering = tokens * max(1.5 * costs.batched_token, costs.lone_token / 128)
        fewest, most = _DEFAULT_MINUTES
        minutes = min(max(2 * answering / 60, fewest), most) + 8 * costs.load / 60
        minutes += (1 + _VLLM_STARTS) * costs.vllm_start / 60
        self.seconds = 60 * math.ceil(max(minutes, self._least(costs, 2048) * 1.5 / 60))
        self._announce()

    def settle_for_quantizing(self, costs: Costs, name: str, fits: bool) -> None:
        """A run that meets its limit ends sooner."""
        least = self.spent + _FIRST_USE + costs.quantizing
        least += fits * (costs.rounding + 2 * _FEWEST_TOKENS * costs.batched_token)
        if not self.seconds:
            wanted = costs.parameters / _PARAMETERS_A_TOKEN * costs.trained_token + costs.rounding
            fewest, most = _DEFAULT_MINUTES
            self.seconds = 60 * math.ceil(min(max(wanted / 60, fewest), most) + least / 60)
            self._announce()
        if self.seconds < least:
            raise InputError(
                f"A budget of {self.seconds:g}s is too short to quantize {name} on this machine. "
                f"Give --budget {math.ceil(least * 1.1 / 60)}m at least."
            )

    def _announce(self) -> None:
        _log.warning(
            "Budget: %dm, from the model's size and this machine's speed. --budget sets another.",
            self.seconds // 60,
        )

    @property
    def deadline(self) -> float:
        """When the work must end, on `time.monotonic`'s clock."""
        return self.started + self.seconds * (1 - _MARGIN) - _REPORT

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

    def _least(self, costs: Costs, prompt_tokens: float) -> float:
        learning = 8 + costs.first_step + 2 * (_FEWEST_TOKENS + prompt_tokens) * costs.batched_token
        measuring = costs.least_measuring(prompt_tokens)
        return (
            self.spent
            + _FIRST_USE
            + 4 * costs.load
            + (1 + _VLLM_STARTS) * costs.vllm_start
            + costs.quantizing
            + learning
            + measuring
            + _REPORT
        )

    def allot(self, costs: Costs, prompt_tokens: float, name: str, alone: bool) -> "Allotment":
        """Refuse a budget that leaves no time to train. Compile if a quarter of it will do.

        A draft that is trained `alone` is not measured against the original.
        """
        loading = 2 * costs.load + _VLLM_STARTS * costs.vllm_start
        least = self._least(costs, prompt_tokens)
        if self.seconds < least:
            raise InputError(
                f"A budget of {self.seconds:g}s is too short to train a draft for {name} on this "
                f"machine. Give --budget {math.ceil(least * 1.1 / 60)}m at least, and more for a "
                "good draft."
            )
        compiling = _FIRST_COMPILE + _LATER_COMPILE
        compiled = has_compiler() and compiling <= min(self.seconds / 4, self.seconds - least)
        spare = self.seconds - least - compiled * compiling
        measuring = costs.least_measuring(prompt_tokens) + min(spare * _MEASURING_SHARE, 200)
        measuring /= 1 + alone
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
        return self.budget.deadline

    @property
    def for_measuring(self) -> float:
        """What is left now, if only measuring and the report remain."""
        return max(self.deadline - time.monotonic() - self.reloading, 1.0)

    @property
    def for_learning(self) -> float:
        """What is left now for writing prompts, answering and training, compiling aside."""
        return max(self.for_measuring - self.measuring - self.costs.first_step, 1.0)
