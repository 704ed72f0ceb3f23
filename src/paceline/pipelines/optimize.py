"""`paceline optimize`: the main job."""

import gc
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import torch

from paceline.draft import load_draft, save_draft
from paceline.pipelines.answering import answer
from paceline.pipelines.budget import Allotment, Budget, Costs
from paceline.pipelines.drafting import train_draft
from paceline.pipelines.machine import default_device
from paceline.pipelines.measuring import Trial, measure
from paceline.pipelines.output import Optimized, check_output, staged
from paceline.pipelines.progress import Progress, silent
from paceline.pipelines.prompts import Prompts, load_prompts, write_prompts
from paceline.pipelines.source import Source
from paceline.quant import load_quantized, quantize, save_quantized
from paceline.report import Report, Training, write_report
from paceline.specdecode import Decoding

_SPECULATION_LENGTHS = range(6)
_WRITING_SHARE, _ANSWERING_SHARE = 0.12, 0.5  # each of the time that is then left for learning
_PROMPTS_A_SECOND = {"cpu": 10, "cuda": 40}  # More than can be answered, so more are not tokenized.


def optimize(
    model: str | Path,
    out: str | Path,
    *,
    data: str | Path | None = None,
    columns: Mapping[str, str] | None = None,
    budget: float = 600,
    overwrite: bool = False,
    progress: Progress = silent,
    started: float | None = None,
) -> Report:
    """Write a quantized `model`, a draft that matches it, and a report to `out`.

    `budget` is in seconds, from `started` on `time.monotonic`'s clock, or else from this call.
    With no `data`, the model writes its own prompts.
    """
    out, device, clock = Path(out).resolve(), default_device(), Budget(budget, started)
    check_output(out, overwrite)
    with clock.paused():
        source = Source.open(model).for_engine()
    most = int(budget * _PROMPTS_A_SECOND[device.type]) + 100
    prompts = load_prompts(data, source, most, columns) if data is not None else None
    typical = median(map(len, prompts.held_out)) if prompts else 100
    time = clock.allot(Costs.estimate(source, device), typical, str(model))

    with staged(out, overwrite) as folder:
        with clock.paused():
            source.download()
        result, verifier = Optimized(folder, source.name), Optimized(out, source.name).target
        _write_target(source, result.target, progress)
        prompts, training = _write_draft(source, result, prompts, time, device, progress)
        result.write_manifest()  # From here on, a failure keeps the work.
        gc.collect()

        trial = Trial(prompts.held_out, Decoding(128), _SPECULATION_LENGTHS, device, time.compiled)
        measured = measure(source, result, trial.within(time), progress)
        result = replace(result, speculative_tokens=measured.speculative_tokens)
        guesses = max(result.speculative_tokens, 1)
        save_draft(load_draft(result.draft), result.draft, verifier, source.config, guesses)

        progress("Writing the report")
        report = Report(
            model=source.name,
            data=None if data is None else str(data),
            format="int8",
            serve_command=replace(result, folder=out).serve_command,
            budget_seconds=budget,
            seconds=clock.spent,
            held_out_prompts=len(prompts.held_out),
            too_long_prompts=prompts.too_long,
            training=training,
            measurement=measured,
        )
        write_report(report, folder)
        result.write_manifest()
    return report


def _write_target(source: Source, folder: Path, progress: Progress) -> None:
    progress("Quantizing")
    model = source.load()
    quantize(model)
    save_quantized(model, folder, on_progress=partial(progress, "Exporting the target"))
    source.tokenizer.save_pretrained(folder)


def _write_draft(
    source: Source,
    result: Optimized,
    prompts: Prompts | None,
    time: Allotment,
    device: torch.device,
    progress: Progress,
) -> tuple[Prompts, Training]:
    progress("Compiling the engine" if time.compiled else "Starting the engine, uncompiled")
    engine = result.load_engine(device, draft=False, compiled=time.compiled)
    engine.generate([[0]], Decoding(2))  # Builds the kernels, before the rest is shared out.
    if prompts is None:
        seconds = time.for_learning * _WRITING_SHARE
        prompts = write_prompts(engine, source, seconds, time.costs, progress)
    seconds = time.for_learning * _ANSWERING_SHARE
    answers = answer(engine, prompts.train, seconds, time.costs, progress)
    del engine
    gc.collect()

    target = load_quantized(result.target)
    draft, training = train_draft(
        target, answers, prompts.train, time.for_learning, device, progress
    )
    save_draft(draft, result.draft, result.target, source.config)
    return prompts, training
