"""`paceline quantize`."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from paceline.pipelines.job import Job
from paceline.pipelines.output import MODELOPT_TARGET, Optimized
from paceline.pipelines.progress import Progress, silent
from paceline.pipelines.prompts import Prompts
from paceline.pipelines.quality import Quality, enforce_limit
from paceline.pipelines.quantizing import Stage
from paceline.quant import FormatName
from paceline.report import Quantization
from paceline.seqpack import InputError


@dataclass(frozen=True)
class Quantized:
    target: str
    serve_command: str
    budget_seconds: float
    too_long_prompts: int
    quantization: Quantization

    def as_dict(self) -> dict[str, Any]:
        fields = asdict(self)
        quantization: dict[str, Any] = fields.pop("quantization")
        return quantization | fields


def quantize(
    model: str | Path,
    out: str | Path,
    *,
    format: FormatName | None = None,
    kv_cache: bool = False,
    keep: Sequence[str] = (),
    max_kl: float | None = None,
    recover: bool = False,
    modelopt: bool = False,
    data: str | Path | None = None,
    columns: Mapping[str, str] | None = None,
    template_arguments: Mapping[str, Any] | None = None,
    budget: float | None = None,
    overwrite: bool = False,
    progress: Progress = silent,
    started: float | None = None,
) -> Quantized:
    """Write a quantized `model` to `out`. `modelopt` adds a copy in ModelOpt's layout."""
    quality = Quality(format, kv_cache, keep, max_kl, recover)
    if modelopt and format not in ("fp8", "nvfp4"):
        raise InputError("--modelopt needs --format fp8 or --format nvfp4.")
    job = Job.open(model, out, overwrite, template_arguments, {}, budget, started)
    source = job.source.unquantized()
    job.spare_inputs()
    job.budget.settle_for_quantizing(job.costs, source.name, recover or format in ("int4", "nvfp4"))
    prompts = job.prompts(data, columns)
    final = Optimized(job.out, source.name, template_arguments=source.template_arguments)
    with job.staged() as folder:
        result = replace(final, folder=folder)
        deadline = job.budget.deadline
        written = write_target(job, quality, prompts, result, deadline, progress, modelopt)
    too_long = prompts.too_long if prompts else 0
    return Quantized(str(final.target), final.serve_command, job.budget.seconds, too_long, written)


def write_target(
    job: Job,
    quality: Quality,
    prompts: Prompts | None,
    result: Optimized,
    deadline: float,
    progress: Progress,
    modelopt: bool = False,
) -> Quantization:
    """Leave a whole result in `result.folder`, so that any later failure keeps it."""
    stage = Stage(job.source, quality, job.device, job.costs, deadline, progress)
    written = stage.write(
        prompts, result.target, result.folder / MODELOPT_TARGET if modelopt else None
    )
    (result.folder / "quantization.json").write_text(json.dumps(asdict(written), indent=2) + "\n")
    result.write_manifest()
    enforce_limit(written)
    return written
