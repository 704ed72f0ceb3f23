"""The commands that make a model fast."""

import json
import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from paceline.cli.display import StageDisplay, print_measurement, printable
from paceline.cli.duration import parse_duration
from paceline.cli.options import DATA, Columns, Json, TemplateArguments, pairs, typed_pairs
from paceline.cli.running import running

Model = Annotated[
    str, Argument(metavar="MODEL", help="A Hugging Face name, or a model's or adapter's folder.")
]
Out = Annotated[Path, Option(metavar="DIR", help="A new or empty folder for the result.")]
Data = Annotated[
    str | None, Option(metavar="FILE", help=f"{DATA} By default the model writes its own.")
]
Method = Annotated[
    Literal["eagle3", "dflash", "dspark"] | None,
    Option(help="The draft's. By default eagle3, or that of --start."),
]
Start = Annotated[
    str | None,
    Option(metavar="DRAFT", help="A draft to refresh: its folder or name, or an earlier result."),
]
StatesGb = Annotated[
    float | None,
    Option(min=0, help="Memory for the target's states. By default a quarter of what is free."),
]
Budget = Annotated[
    str | None,
    Option(metavar="TIME", help="For the whole run, as in 10m. By default it suits the model."),
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an earlier result.")]


def optimize(
    model: Model,
    out: Out,
    data: Data = None,
    columns: Columns = None,
    template_arguments: TemplateArguments = None,
    method: Method = None,
    start: Start = None,
    states_gb: StatesGb = None,
    budget: Budget = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Quantize MODEL, train a draft that matches it, and measure both."""
    started, seconds = time.monotonic(), None if budget is None else parse_duration(budget)
    with running(), StageDisplay() as progress:
        from paceline import pipelines

        report = pipelines.optimize(
            model,
            out,
            data=data,
            columns=pairs(columns),
            template_arguments=typed_pairs(template_arguments),
            method=method,
            start=start,
            states_gb=states_gb,
            budget=seconds,
            overwrite=overwrite,
            progress=progress,
            started=started,
        )
    if as_json:
        print(json.dumps(report.as_dict()))
        return
    print_measurement(report.measurement)
    _print_ending(report.too_long_prompts, f"Report: {out / 'report.html'}", report.serve_command)


def draft(
    model: Model,
    out: Out,
    data: Data = None,
    columns: Columns = None,
    template_arguments: TemplateArguments = None,
    method: Method = None,
    start: Start = None,
    loss: Annotated[Literal["kl", "acceptance", "l1"] | None, Option(help="By default kl.")] = None,
    states_gb: StatesGb = None,
    budget: Budget = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Train a draft for MODEL as it is, quantized or not."""
    started, seconds = time.monotonic(), None if budget is None else parse_duration(budget)
    with running(), StageDisplay() as progress:
        from paceline import pipelines

        result = pipelines.draft(
            model,
            out,
            data=data,
            columns=pairs(columns),
            template_arguments=typed_pairs(template_arguments),
            method=method,
            start=start,
            loss=loss,
            states_gb=states_gb,
            budget=seconds,
            overwrite=overwrite,
            progress=progress,
            started=started,
        )
    if as_json:
        print(json.dumps(asdict(result)))
        return
    print("Guesses  Acceptance length  Tokens/s")
    for tried in result.speculation:
        mark = "  chosen" * (tried.speculative_tokens == result.speculative_tokens)
        figures = f"{tried.acceptance_length:19.2f}{tried.tokens_per_second:10.1f}"
        print(f"{tried.speculative_tokens:7}{figures}{mark}")
    print(f"Held-out prompts timed: {result.speculation[0].prompts}")
    _print_ending(result.too_long_prompts, f"Draft:  {result.draft}", result.serve_command)


def _print_ending(too_long_prompts: int, product: str, serve_command: str) -> None:
    if too_long_prompts:
        print(f"Prompts left out as too long: {too_long_prompts}")
    print(printable(f"\n{product}\nServe:  {serve_command}"))
