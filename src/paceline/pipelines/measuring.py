"""An optimized model beside its original: speed by stage, acceptance and KL."""

import gc
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from paceline.pipelines.budget import Allotment
from paceline.pipelines.machine import describe
from paceline.pipelines.output import Optimized
from paceline.pipelines.progress import Progress
from paceline.pipelines.source import Source
from paceline.pipelines.timing import Contender, race, transformers_generate
from paceline.quant import measure_divergence
from paceline.report import Measurement, Speculation, stage_gains
from paceline.seqpack import Example
from paceline.specdecode import Acceptance, Decoding, EmbeddedEngine, compute_dtype

_KL_PROMPTS = 32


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
        kl_prompt = 2 * costs.batched_token * (max(map(len, self.prompts)) + new_tokens)
        return replace(
            self,
            decoding=replace(self.decoding, max_new_tokens=new_tokens),
            seconds=seconds,
            deadline=allotment.deadline,
            kl_prompts=int(min(max(0.15 * seconds / kl_prompt, 1), _KL_PROMPTS)),
        )


def measure(source: Source, optimized: Optimized, trial: Trial, progress: Progress) -> Measurement:
    """Load everything from disk, one model at a time, so that the device holds only one."""
    progress("Loading the target and draft")
    engine = optimized.load_engine(trial.device, draft=any(trial.lengths), compiled=trial.compiled)
    stop_tokens = engine.stop_tokens
    by_length = {n: Contender.on(engine, trial.decoding, n) for n in sorted({0, *trial.lengths})}
    race([*by_length.values()], trial.prompts, trial.seconds * 0.6, "Timing the target", progress)
    progress("Answering for the KL")
    answers = _answers_with_states(engine, trial)
    speculation = [_speculation(length, contender) for length, contender in by_length.items()]
    del engine, by_length
    gc.collect()

    progress("Loading the original")
    original, dtype = source.load(), compute_dtype(trial.device)
    original.to(trial.device)
    engine = EmbeddedEngine(
        original, device=trial.device, stop_tokens=stop_tokens, compiled=trial.compiled
    )
    for parameter in original.parameters():  # Not the buffers: rotary frequencies stay float32.
        parameter.data = parameter.data.to(dtype)
    progress("Measuring the KL")
    divergence = measure_divergence(original, answers)
    baseline = Contender(transformers_generate(original, stop_tokens), trial.decoding)
    unquantized = Contender.on(engine, trial.decoding)
    left = max(trial.deadline - time.monotonic(), 0.1)
    race([baseline, unquantized], trial.prompts, left, "Timing the original", progress)

    eligible = [s for s in speculation if s.speculative_tokens in trial.lengths]
    best = max(eligible, key=lambda s: s.tokens_per_second)
    speeds = {
        "original": (baseline.tokens_per_second, len(baseline.completions)),
        "engine": (unquantized.tokens_per_second, len(unquantized.completions)),
        "quantized": (speculation[0].tokens_per_second, speculation[0].prompts),
        "draft": (best.tokens_per_second, best.prompts),
    }
    return Measurement(
        tokens_per_second=best.tokens_per_second,
        speedup=best.tokens_per_second / baseline.tokens_per_second,
        acceptance_length=best.acceptance_length,
        speculative_tokens=best.speculative_tokens,
        kl=divergence.kl,
        top1_agreement=divergence.top1_agreement,
        kl_tokens=divergence.tokens,
        kl_by_prompt=divergence.kl_by_example,
        stages=stage_gains(speeds),
        speculation=speculation,
        device=describe(trial.device),
        baseline_dtype=str(dtype).removeprefix("torch."),
        compiled=trial.compiled,
        batch_size=trial.decoding.batch_size,
        max_new_tokens=trial.decoding.max_new_tokens,
        temperature=trial.decoding.temperature,
    )


def _answers_with_states(engine: EmbeddedEngine, trial: Trial) -> list[Example]:
    decoding = replace(trial.decoding, batch_size=8, keep_states=())
    return [c.as_example() for c in engine.generate(trial.prompts[: trial.kl_prompts], decoding)]


def _speculation(length: int, contender: Contender) -> Speculation:
    acceptance = Acceptance.of(contender.completions, length)
    return Speculation(
        speculative_tokens=length,
        tokens_per_second=contender.tokens_per_second,
        acceptance_length=acceptance.length,
        acceptance_by_position=acceptance.rates,
        prompts=len(contender.completions),
    )
