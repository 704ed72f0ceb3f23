"""`paceline bench`."""

from collections.abc import Mapping
from pathlib import Path

from paceline.pipelines.machine import default_device, has_compiler
from paceline.pipelines.measuring import Trial, measure
from paceline.pipelines.output import Optimized
from paceline.pipelines.progress import Progress, silent
from paceline.pipelines.source import Source
from paceline.report import Measurement
from paceline.seqpack import read_prompts
from paceline.specdecode import Decoding


def bench(
    folder: str | Path,
    data: str | Path,
    *,
    columns: Mapping[str, str] | None = None,
    limit: int | None = 10,
    draft: bool = True,
    temperature: float = 0.0,
    max_new_tokens: int = 128,
    batch_size: int = 1,
    progress: Progress = silent,
) -> Measurement:
    """Measure the result in `folder` beside its original, on `limit` prompts."""
    optimized = Optimized.open(folder)
    decoding = Decoding(max_new_tokens, temperature, batch_size=batch_size, seed=0)
    prompts = read_prompts(data, columns, limit)
    source = Source.open(optimized.model).for_engine()
    tokens = [optimized.source.encode(prompt) for prompt in prompts]
    lengths = [optimized.speculative_tokens if draft else 0]
    trial = Trial(tokens, decoding, lengths, default_device(), has_compiler())
    return measure(source, optimized, trial, progress)
