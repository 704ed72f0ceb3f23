"""An optimized model beside its original: speed by stage, acceptance and KL."""

import gc
import time
from dataclasses import replace

import torch
from transformers import PreTrainedModel

from paceline.pipelines.baseline import Baseline
from paceline.pipelines.machine import describe, on_device
from paceline.pipelines.output import Optimized
from paceline.pipelines.progress import Progress
from paceline.pipelines.source import Source
from paceline.pipelines.timing import Timing, race
from paceline.pipelines.tuning import Trial, choose, speculation_of, time_lengths
from paceline.quant import measure_divergence, own_format
from paceline.report import Measurement, stage_gains
from paceline.seqpack import Example
from paceline.specdecode import Deployment, EmbeddedEngine, compute_dtype, runs_natively


def measure(source: Source, optimized: Optimized, trial: Trial, progress: Progress) -> Measurement:
    """Load everything from disk, one model at a time, so that the device holds only one."""
    device, size = trial.runner.device, trial.decoding.batch_size
    timings, answers, stop_tokens = _time_target(optimized, trial, progress)
    gc.collect()
    original, plain = source.load(), timings[size, 0]
    prompts = trial.filling(size)[: len(plain.completions)]
    steps = {
        "quantized"
        if optimized.source.quantization and not source.quantization
        else "engine": plain
    }
    # An adapter's merged weights are in no file that vLLM could load.
    if "quantized" in steps and not (source.base and trial.runner.vllm):
        unquantized = _time_original(source, original, replace(trial, prompts=prompts), progress)
        steps, prompts = {"engine": unquantized, **steps}, prompts[: len(unquantized.completions)]
    gc.collect()

    progress("Measuring the KL")
    original = on_device(original, device)
    divergence = measure_divergence(original, answers)
    baseline = Timing(trial.decoding)
    left = max(trial.deadline - time.monotonic(), 0.1)
    race(
        [(Baseline(original, stop_tokens), baseline)],
        prompts,
        left,
        "Timing transformers",
        progress,
    )

    best = choose([speculation_of(timings[size, n]) for n in trial.lengths])
    steps = {"original": baseline, **steps, "draft": timings[size, best.speculative_tokens]}
    batches = len(baseline.seconds)  # Stages are compared on the prompts that all of them ran.
    stages = stage_gains({name: t.tokens_per_second(batches) for name, t in steps.items()})
    return Measurement(
        tokens_per_second=stages[-1].tokens_per_second,
        speedup=stages[-1].speedup,
        acceptance_length=best.acceptance_length,
        speculative_tokens=best.speculative_tokens,
        kl=divergence.kl,
        top1_agreement=divergence.top1_agreement,
        kl_tokens=divergence.tokens,
        kl_by_prompt=divergence.kl_by_example,
        stages=stages,
        prompts=len(baseline.completions),
        speculation=list(map(speculation_of, timings.values())),
        device=describe(device),
        baseline_dtype=str(compute_dtype(device)).removeprefix("torch."),
        compiled=trial.runner.compiled,
        batch_size=size,
        max_new_tokens=trial.decoding.max_new_tokens,
        temperature=trial.decoding.temperature,
        weights=_weights(optimized.source, device, trial.runner.vllm),
        engine=trial.runner.name,
    )


def _weights(target: Source, device: torch.device, vllm: bool) -> str:
    format = own_format(target.config)
    native = vllm or (format and runs_natively(format, device))
    return (format.label if format else "quantized weights") + ("" if native else ", emulated")


def _time_target(
    optimized: Optimized, trial: Trial, progress: Progress
) -> tuple[dict[tuple[int, int], Timing], list[Example], frozenset[int]]:
    """Timings, answers with their states for the KL, and the stop tokens."""
    timings, engine = time_lengths(optimized, trial, 0.5 * trial.seconds, progress)
    progress("Answering for the KL")
    if not isinstance(engine, EmbeddedEngine):
        engine = optimized.load_engine(trial.runner.device, draft=False, compiled=False)
    decoding = replace(trial.decoding, batch_size=8, keep_states=())
    answers = engine.generate(trial.prompts[: trial.kl_prompts], decoding)
    return timings, [answer.as_example() for answer in answers], engine.stop_tokens


def _time_original(
    source: Source, original: PreTrainedModel, trial: Trial, progress: Progress
) -> Timing:
    progress("Loading the original")
    timing, runner = Timing(trial.decoding), trial.runner
    with (
        runner.served(Deployment(source.name))
        if runner.vllm
        else source.engine(original, None, runner.device, runner.compiled)
    ) as engine:
        stage = "Timing the original in the engine"
        race([(engine, timing)], trial.prompts, 0.1 * trial.seconds, stage, progress)
    return timing
