"""The commands that make a model fast."""

import json
import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from paceline.cli.display import StageDisplay, print_measurement, printable
from paceline.cli.duration import parse_duration
from paceline.cli.options import (
    DATA,
    Columns,
    EngineName,
    Json,
    TemplateArguments,
    pairs,
    typed_pairs,
)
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
Concurrency = Annotated[int, Option(min=1, help="Requests that you will serve at once.")]
Temperature = Annotated[float, Option(min=0, help="That you will serve at. 0 is greedy.")]
Budget = Annotated[
    str | None,
    Option(metavar="TIME", help="For the whole run, as in 10m. By default it suits the model."),
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an earlier result.")]
Format = Annotated[
    Literal["int8", "w8a8", "int4", "fp8", "nvfp4"] | None,
    Option(help="By default the smallest that the device runs and that meets the KL limit."),
]
KvCache = Annotated[bool, Option("--kv-cache", help="Calibrate an FP8 KV cache too.")]
Keep = Annotated[
    list[str] | None, Option(metavar="PATTERN", help="Layers to leave in floats: '*.layers.0.*'.")
]
MaxKl = Annotated[
    float | None, Option(help="In nats a token. By default 0.02 for 8 bits, and 0.1 for 4.")
]
Recover = Annotated[bool, Option("--recover", help="Go on lowering the KL below its limit.")]


def quantize(
    model: Model,
    out: Out,
    format: Format = None,
    kv_cache: KvCache = False,
    keep: Keep = None,
    max_kl: MaxKl = None,
    recover: Recover = False,
    modelopt: Annotated[
        bool, Option("--modelopt", help="Add a copy in ModelOpt's layout.")
    ] = False,
    data: Data = None,
    columns: Columns = None,
    template_arguments: TemplateArguments = None,
    budget: Budget = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Quantize MODEL, and keep its KL from the original within a limit."""
    result = _run("quantize", locals())
    if as_json:
        print(json.dumps(result.as_dict()))
        return
    print("\n".join(result.quantization.summary), "\n\nShare of the KL  Layer", sep="")
    for row in result.quantization.sensitive_layers:
        kept = "  kept in floats" * (row.layer in result.quantization.float_layers)
        print(f"{row.share:15.1%}  {row.layer}{kept}")
    _print_ending(result.too_long_prompts, f"Target: {result.target}", result.serve_command)


def optimize(
    model: Model,
    out: Out,
    data: Data = None,
    columns: Columns = None,
    template_arguments: TemplateArguments = None,
    format: Format = None,
    kv_cache: KvCache = False,
    keep: Keep = None,
    max_kl: MaxKl = None,
    recover: Recover = False,
    method: Annotated[
        Literal["eagle3", "dflash", "dspark", "ngram"] | None,
        Option(help="The draft's. By default eagle3, or that of --start. ngram trains nothing."),
    ] = None,
    start: Start = None,
    states_gb: StatesGb = None,
    concurrency: Concurrency = 1,
    temperature: Temperature = 0.0,
    engine: EngineName = "auto",
    budget: Budget = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Quantize MODEL, train a draft that matches it, and measure both."""
    report = _run("optimize", locals())
    if as_json:
        print(json.dumps(report.as_dict()))
        return
    print("\n".join(report.quantization.summary))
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
    concurrency: Concurrency = 1,
    temperature: Temperature = 0.0,
    engine: EngineName = "auto",
    budget: Budget = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Train a draft for MODEL as it is, quantized or not."""
    result = _run("draft", locals())
    if as_json:
        print(json.dumps(asdict(result)))
        return
    print("Batch  Guesses  Acceptance length  Tokens/s")
    for tried in result.speculation:
        case = tried.batch_size, tried.speculative_tokens
        mark = "  chosen" * (case == (concurrency, result.speculative_tokens))
        figures = f"{tried.acceptance_length:19.2f}{tried.tokens_per_second:10.1f}"
        print(f"{tried.batch_size:5}{tried.speculative_tokens:9}{figures}{mark}")
    print(f"Held-out prompts timed: {result.speculation[-1].prompts}. Engine: {result.engine}.")
    _print_ending(result.too_long_prompts, f"Draft:  {result.draft}", result.serve_command)


def _run(pipeline: str, options: dict[str, Any]) -> Any:
    """Call the function of that name, whose arguments are the command's options."""
    given = {name: x for name, x in options.items() if x is not None and name != "as_json"}
    readers = {"budget": parse_duration, "columns": pairs, "template_arguments": typed_pairs}
    given |= {name: read(given[name]) for name, read in readers.items() if name in given}
    started = time.monotonic()
    with running(), StageDisplay() as progress:
        from paceline import pipelines

        return getattr(pipelines, pipeline)(**given, progress=progress, started=started)


def _print_ending(too_long_prompts: int, product: str, serve_command: str) -> None:
    if too_long_prompts:
        print(f"Prompts left out as too long: {too_long_prompts}")
    print(printable(f"\n{product}\nServe:  {serve_command}"))
