"""`paceline draft`."""

import gc
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from paceline.draft import Loss, Method
from paceline.pipelines.drafting import write_draft
from paceline.pipelines.job import Job
from paceline.pipelines.output import Optimized
from paceline.pipelines.progress import Progress, silent
from paceline.pipelines.runner import EngineName
from paceline.pipelines.tuning import choices, speculation_of, time_lengths, tuned
from paceline.report import Speculation, Training
from paceline.seqpack import InputError


@dataclass(frozen=True)
class Drafted:
    draft: str
    target: str
    serve_command: str
    tokens_per_second: float
    speedup: float  # over the same target with no draft
    acceptance_length: float
    speculative_tokens: int
    speculation: list[Speculation]
    engine: str
    budget_seconds: float
    seconds: float
    too_long_prompts: int
    training: Training


def draft(
    model: str | Path,
    out: str | Path,
    *,
    data: str | Path | None = None,
    columns: Mapping[str, str] | None = None,
    template_arguments: Mapping[str, Any] | None = None,
    method: Method | None = None,
    start: str | Path | None = None,
    loss: Loss | None = None,
    states_gb: float | None = None,
    concurrency: int = 1,
    temperature: float = 0.0,
    engine: EngineName = "auto",
    budget: float | None = None,
    overwrite: bool = False,
    progress: Progress = silent,
    started: float | None = None,
) -> Drafted:
    """Write a draft for `model` as it is to `out`. The arguments are `optimize`'s."""
    settings = {"method": method, "start": start, "loss": loss, "states_gb": states_gb}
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
        joins=True,
    )
    assert job.design
    source, final = job.source, _result(job)
    prompts, time = job.plan(data, columns, alone=True)

    with job.staged() as folder:
        result = replace(final, folder=folder, elsewhere=None if source.base else source.name)
        if source.base:
            progress("Merging the adapter")
            source.save(source.load(), result.target)
        prompts, training = write_draft(result, job.design, prompts, time, job.runner, progress)
        result.write_manifest()  # From here on, a failure keeps the work.
        gc.collect()

        trial = job.trial(prompts, training, time)
        timings = time_lengths(result, trial, trial.seconds, progress)[0]
        tried = list(map(speculation_of, timings.values()))
        best, final = choices(tried)[-1], tuned(final, tried)
        report = Drafted(
            draft=str(final.draft),
            target=str(final.target),
            serve_command=final.serve_command,
            tokens_per_second=best.tokens_per_second,
            speedup=best.tokens_per_second / timings[concurrency, 0].tokens_per_second(),
            acceptance_length=best.acceptance_length,
            speculative_tokens=best.speculative_tokens,
            speculation=tried,
            engine=job.runner.name,
            budget_seconds=job.budget.seconds,
            seconds=job.budget.spent,
            too_long_prompts=prompts.too_long,
            training=training,
        )
        (folder / "report.json").write_text(json.dumps(asdict(report), indent=2) + "\n")
        final.seal(result)
    return report


def _result(job: Job) -> Optimized:
    """The target is an adapter merged into `out`, the one already there, or a model elsewhere."""
    source = job.source
    result = Optimized(job.out, source.name, 0, job.method, source.template_arguments)
    if source.base:
        job.spare_inputs()
        return result
    if Path(source.name) == result.target.resolve():
        return replace(result, model=Optimized.open(job.out).model)
    if result.target.exists():
        raise InputError(
            f"{job.out} holds another target, which this draft would not match. Use another --out."
        )
    return replace(result, elsewhere=source.name)
