"""An optimized model beside its original: speed by stage, acceptance and KL."""

import gc
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from transformers import PreTrainedModel

from paceline.pipelines.budget import Allotment
from paceline.pipelines.machine import describe, on_device
from paceline.pipelines.output import Optimized
from paceline.pipelines.progress import Progress
from paceline.pipelines.source import Source
from paceline.pipelines.timing import Timing, race, transformers_generate
from paceline.quant import measure_divergence, own_format
from paceline.report import Measurement, Speculation, stage_gains
from paceline.seqpack import Example
from paceline.specdecode import Acceptance, Decoding, EmbeddedEngine, compute_dtype, runs_natively

_KL_PROMPTS = 32
_NOISE = 0.03


@dataclass(frozen=True)
class Trial:
    """What to measure. With `seconds` to keep to, it uses as many of the prompts as fit."""

    prompts: Sequence[list[int]]
    decoding: Decoding
    lengths: Sequence[int]  # speculation lengths to choose from, where 0 is no draft
    device: torch.device
    compiled: bool
    seconds: float = math.inf  # for the measurements, loading aside
    deadline: float = math.inf  # on `time.monotonic`'s clock
    kl_prompts: int = _KL_PROMPTS

    def within(self, allotment: Allotment) -> "Trial":
        """The same trial, with answers short enough for a couple of rounds in the time left."""
        seconds, costs = allotment.for_measuring, allotment.costs
        new_tokens = int(min(max(seconds / costs.lone_token / 6, 8), self.decoding.max_new_tokens))
        fitting = [p for p in self.prompts if costs.measured_prompt(len(p)) < seconds / 3]
        prompts = fitting or [min(self.prompts, key=len)]
        kl_prompt = 2 * costs.batched_token * (max(map(len, prompts)) + new_tokens)
        return replace(
            self,
            prompts=prompts,
            decoding=replace(self.decoding, max_new_tokens=new_tokens),
            seconds=seconds,
            deadline=allotment.deadline,
            kl_prompts=int(min(max(0.15 * seconds / kl_prompt, 1), _KL_PROMPTS)),
        )


def measure(source: Source, optimized: Optimized, trial: Trial, progress: Progress) -> Measurement:
    """Load everything from disk, one model at a time, so that the device holds only one."""
    by_length, answers, stop_tokens = _time_target(optimized, trial, progress)
    gc.collect()
    original, dtype = source.load(), compute_dtype(trial.device)
    prompts = trial.prompts[: len(by_length[0].completions)]
    steps = {"engine": by_length[0]}
    if optimized.source.quantization and not source.quantization:
        unquantized = _time_engine(original, stop_tokens, replace(trial, prompts=prompts), progress)
        steps = {"engine": unquantized, "quantized": by_length[0]}
    gc.collect()

    progress("Measuring the KL")
    original = on_device(original, trial.device)
    divergence = measure_divergence(original, answers)
    baseline, prompts = Timing(trial.decoding), prompts[: len(steps["engine"].completions)]
    contenders = [(transformers_generate(original, stop_tokens), baseline)]
    left = max(trial.deadline - time.monotonic(), 0.1)
    race(contenders, prompts, left, "Timing transformers", progress)

    best = choose([_speculation(by_length[n]) for n in trial.lengths]).speculative_tokens
    timings = {"original": baseline, **steps, "draft": by_length[best]}
    batches = len(baseline.seconds)  # Stages are compared on the prompts that all of them ran.
    stages = stage_gains({name: t.tokens_per_second(batches) for name, t in timings.items()})
    return Measurement(
        tokens_per_second=stages[-1].tokens_per_second,
        speedup=stages[-1].speedup,
        acceptance_length=_speculation(by_length[best]).acceptance_length,
        speculative_tokens=best,
        kl=divergence.kl,
        top1_agreement=divergence.top1_agreement,
        kl_tokens=divergence.tokens,
        kl_by_prompt=divergence.kl_by_example,
        stages=stages,
        prompts=len(baseline.completions),
        speculation=[_speculation(timing) for timing in by_length.values()],
        device=describe(trial.device),
        baseline_dtype=str(dtype).removeprefix("torch."),
        compiled=trial.compiled,
        batch_size=trial.decoding.batch_size,
        max_new_tokens=trial.decoding.max_new_tokens,
        temperature=trial.decoding.temperature,
        weights=_weights(optimized.source, trial.device),
    )


def _weights(target: Source, device: torch.device) -> str:
    if not (format := own_format(target.config)):
        return "quantized weights, emulated"
    return format.label + ("" if runs_natively(format, device) else ", emulated")


def tune(optimized: Optimized, trial: Trial, progress: Progress) -> list[Speculation]:
    """Load the target and draft from disk, and time each speculation length, 0 first."""
    _, by_length = _time_lengths(optimized, trial, trial.seconds, progress)
    return [_speculation(timing) for timing in by_length.values()]


def choose(tried: Sequence[Speculation]) -> Speculation:
    """The longest that is as fast as any within the timing's noise, and beats having no draft.

    A server on a GPU pays less for each further guess than the embedded engine does.
    """
    fastest = max(length.tokens_per_second for length in tried)
    plain = max((s.tokens_per_second for s in tried if not s.speculative_tokens), default=0)
    level = [s for s in tried if s.tokens_per_second >= max(fastest * (1 - _NOISE), plain)]
    return max(level, key=lambda length: length.speculative_tokens)


def _time_lengths(
    optimized: Optimized, trial: Trial, seconds: float, progress: Progress
) -> tuple[EmbeddedEngine, dict[int, Timing]]:
    progress("Loading the target and draft")
    engine = optimized.load_engine(trial.device, draft=any(trial.lengths), compiled=trial.compiled)
    lengths = sorted({0, *trial.lengths})
    by_length = {n: Timing(replace(trial.decoding, speculative_tokens=n)) for n in lengths}
    contenders = [(engine.generate, timing) for timing in by_length.values()]
    race(contenders, trial.prompts, seconds, "Timing the target", progress)
    return engine, by_length


def _time_target(
    optimized: Optimized, trial: Trial, progress: Progress
) -> tuple[dict[int, Timing], list[Example], frozenset[int]]:
    """Timings by speculation length, answers with their states for the KL, and the stop tokens."""
    engine, by_length = _time_lengths(optimized, trial, 0.5 * trial.seconds, progress)
    progress("Answering for the KL")
    decoding = replace(trial.decoding, batch_size=8, keep_states=())
    answers = engine.generate(trial.prompts[: trial.kl_prompts], decoding)
    return by_length, [answer.as_example() for answer in answers], engine.stop_tokens


def _time_engine(
    original: PreTrainedModel, stop_tokens: frozenset[int], trial: Trial, progress: Progress
) -> Timing:
    progress("Loading the original")
    engine = EmbeddedEngine(
        original, device=trial.device, stop_tokens=stop_tokens, compiled=trial.compiled
    )
    timing, stage = Timing(trial.decoding), "Timing the original in the engine"
    race([(engine.generate, timing)], trial.prompts, 0.1 * trial.seconds, stage, progress)
    return timing


def _speculation(timing: Timing) -> Speculation:
    length = timing.decoding.speculative_tokens
    acceptance = Acceptance.of(timing.completions, length)
    return Speculation(
        speculative_tokens=length,
        tokens_per_second=timing.tokens_per_second(),
        acceptance_length=acceptance.length,
        acceptance_by_position=acceptance.rates,
        prompts=len(timing.completions),
    )
