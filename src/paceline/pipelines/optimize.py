"""`paceline optimize`: the main job."""

import gc
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from time import monotonic
from typing import Any, Literal

from paceline.draft import Method
from paceline.pipelines.drafting import prompts_to_measure, write_draft
from paceline.pipelines.job import Job
from paceline.pipelines.measuring import measure
from paceline.pipelines.output import Optimized
from paceline.pipelines.progress import Progress, silent
from paceline.pipelines.quality import Quality
from paceline.pipelines.quantize import write_target
from paceline.pipelines.runner import EngineName
from paceline.pipelines.tuning import tuned
from paceline.quant import FormatName
from paceline.report import Report, write_report

_QUANTIZING_SHARE = 0.5  # of the time for learning, at the most


def optimize(
    model: str | Path,
    out: str | Path,
    *,
    data: str | Path | None = None,
    columns: Mapping[str, str] | None = None,
    template_arguments: Mapping[str, Any] | None = None,
    format: FormatName | None = None,
    kv_cache: bool = False,
    keep: Sequence[str] = (),
    max_kl: float | None = None,
    recover: bool = False,
    method: Method | Literal["ngram"] | None = None,
    start: str | Path | None = None,
    states_gb: float | None = None,
    concurrency: int = 1,
    temperature: float = 0.0,
    engine: EngineName = "auto",
    budget: float | None = None,
    overwrite: bool = False,
    progress: Progress = silent,
    started: float | None = None,
) -> Report:
    """Write a quantized `model`, a draft that matches it, and a report to `out`.

    `budget` is in seconds, from `started` on `time.monotonic`'s clock, or else from this call.
    With no `data`, the model writes its own prompts. `start` is a draft to go on from.
    The speculation length is tuned for `concurrency` requests at once, at `temperature`.
    """
    quality = Quality(format, kv_cache, keep, max_kl, recover)
    settings = {"method": method, "start": start, "states_gb": states_gb}
    job = Job.open(
        model,
        out,
        overwrite,
        template_arguments,
        settings,
        budget,
        started,
        engine,
        concurrency,
        temperature,
    )
    source = job.source.unquantized()
    job.spare_inputs()
    prompts, time = job.plan(data, columns)
    final = Optimized(job.out, source.name, 0, job.method, source.template_arguments)

    with job.staged() as folder:
        result = replace(final, folder=folder)
        deadline = monotonic() + (_QUANTIZING_SHARE if job.design else 0.9) * time.for_learning
        quantization = write_target(job, quality, prompts, result, deadline, progress)
        gc.collect()
        training = None
        if job.design:
            prompts, training = write_draft(result, job.design, prompts, time, job.runner, progress)
        prompts = prompts or prompts_to_measure(result, time, job.runner, progress)
        gc.collect()

        measured = measure(source, result, job.trial(prompts, training, time), progress)
        final = tuned(final, measured.speculation)
        progress("Writing the report")
        report = Report(
            model=source.name,
            data=None if data is None else str(data),
            format=quantization.format,
            serve_command=final.serve_command,
            budget_seconds=job.budget.seconds,
            seconds=job.budget.spent,
            held_out_prompts=len(prompts.held_out),
            too_long_prompts=prompts.too_long,
            quantization=quantization,
            training=training,
            measurement=measured,
        )
        write_report(report, folder)
        final.seal(result)
    return report
