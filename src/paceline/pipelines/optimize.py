"""`paceline optimize`: the main job."""

import gc
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from paceline.draft import Method
from paceline.pipelines.drafting import write_draft
from paceline.pipelines.job import Job
from paceline.pipelines.measuring import measure
from paceline.pipelines.output import Optimized
from paceline.pipelines.progress import Progress, silent
from paceline.pipelines.source import Source
from paceline.quant import quantize, save_quantized
from paceline.report import Report, write_report
from paceline.seqpack import InputError

_QUANTIZED_TYPES = ("llama", "mistral", "qwen2", "qwen3")


def optimize(
    model: str | Path,
    out: str | Path,
    *,
    data: str | Path | None = None,
    columns: Mapping[str, str] | None = None,
    template_arguments: Mapping[str, Any] | None = None,
    method: Method | None = None,
    start: str | Path | None = None,
    states_gb: float | None = None,
    budget: float | None = None,
    overwrite: bool = False,
    progress: Progress = silent,
    started: float | None = None,
) -> Report:
    """Write a quantized `model`, a draft that matches it, and a report to `out`.

    `budget` is in seconds, from `started` on `time.monotonic`'s clock, or else from this call.
    With no `data`, the model writes its own prompts. `start` is a draft to go on from.
    """
    settings = {"method": method, "start": start, "states_gb": states_gb}
    job = Job.open(model, out, overwrite, template_arguments, settings, budget, started)
    source = job.source.unquantized()
    if (kind := source.config.model_type) not in _QUANTIZED_TYPES:
        raise InputError(
            f"{model} is a {kind} model, which Paceline cannot quantize. Use `paceline draft`."
        )
    job.spare_inputs()
    prompts, time = job.plan(data, columns)
    final = Optimized(job.out, source.name, 0, job.design.method, source.template_arguments)

    with job.staged() as folder:
        result = replace(final, folder=folder)
        _write_target(source, result.target, progress)
        prompts, training = write_draft(result, job.design, prompts, time, job.device, progress)
        result.write_manifest()  # From here on, a failure keeps the work.
        gc.collect()

        measured = measure(source, result, job.trial(prompts, training, time), progress)
        final = replace(final, speculative_tokens=measured.speculative_tokens)
        progress("Writing the report")
        report = Report(
            model=source.name,
            data=None if data is None else str(data),
            format="int8",
            serve_command=final.serve_command,
            budget_seconds=job.budget.seconds,
            seconds=job.budget.spent,
            held_out_prompts=len(prompts.held_out),
            too_long_prompts=prompts.too_long,
            training=training,
            measurement=measured,
        )
        write_report(report, folder)
        final.seal(result)
    return report


def _write_target(source: Source, folder: Path, progress: Progress) -> None:
    progress("Quantizing")
    model = source.load()
    quantize(model)
    save_quantized(model, folder, on_progress=partial(progress, "Exporting the target"))
    source.tokenizer.save_pretrained(folder)
