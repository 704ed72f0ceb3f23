"""Argument parsing. Each command imports its pipeline when it runs, so `--help` needs no torch."""

import json
import logging
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, TextIO

import typer
from typer import Argument, Option

from paceline.cli.display import StageDisplay, print_measurement, printable
from paceline.cli.duration import parse_duration

app = typer.Typer(
    help="Make a fine-tuned language model fast to serve.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_DATA = "JSON Lines or JSON rows with a messages, prompt, question or instruction field."
Folder = Annotated[Path, Argument(metavar="DIR", help="A folder that `optimize` wrote.")]
Json = Annotated[bool, Option("--json", help="Print JSON, and nothing else, on stdout.")]
NoDraft = Annotated[bool, Option("--no-draft", help="Decode one token at a time.")]
Temperature = Annotated[float, Option(min=0, help="0 is greedy.")]
MaxNewTokens = Annotated[int, Option(min=1, help="The longest answer.")]
Limit = Annotated[int | None, Option(min=1, help="Use only this many prompts, from the top.")]
BatchSize = Annotated[int, Option(min=1, help="Prompts decoded at once.")]


@contextmanager
def _running() -> Iterator[TextIO]:
    """Yield stdout for results, keep libraries off it, and end a user's mistake in one message."""
    results = sys.stdout
    with redirect_stdout(sys.stderr), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # Libraries' notices to each other.
        # ModelOpt imports vLLM where it is installed, which lists the GPU kernels that it misses.
        logging.getLogger("vllm").setLevel(logging.ERROR)
        from transformers.utils.logging import disable_progress_bar

        from paceline.seqpack import InputError

        disable_progress_bar()
        try:
            yield results
        except InputError as error:
            print(f"Error: {printable(str(error))}", file=sys.stderr)
            raise typer.Exit(2) from None


@app.command()
def optimize(
    model: Annotated[str, Argument(metavar="MODEL", help="A Hugging Face name, or a folder.")],
    out: Annotated[Path, Option(metavar="DIR", help="A new or empty folder for the result.")],
    data: Annotated[
        Path | None, Option(metavar="FILE", help=f"{_DATA} By default the model writes its own.")
    ] = None,
    budget: Annotated[
        str, Option(metavar="TIME", help="For the whole run, model download aside.")
    ] = "10m",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier result.")] = False,
    as_json: Json = False,
) -> None:
    """Quantize MODEL, train a draft that matches it, and measure both."""
    started, seconds = time.monotonic(), parse_duration(budget)
    with _running(), StageDisplay() as progress:
        from paceline import pipelines

        report = pipelines.optimize(
            model,
            out,
            data=data,
            budget=seconds,
            overwrite=overwrite,
            progress=progress,
            started=started,
        )
    if as_json:
        print(json.dumps(report.as_dict()))
        return
    print_measurement(report.measurement)
    if report.too_long_prompts:
        print(f"Prompts left out as too long: {report.too_long_prompts}")
    print(printable(f"\nReport: {out / 'report.html'}\nServe:  {report.serve_command}"))


@app.command()
def generate(
    folder: Folder,
    prompt: Annotated[str | None, Argument(metavar="[PROMPT]", help="A user's message.")] = None,
    data: Annotated[Path | None, Option(metavar="FILE", help=_DATA)] = None,
    no_draft: NoDraft = False,
    temperature: Temperature = 0.0,
    max_new_tokens: MaxNewTokens = 256,
    limit: Limit = None,
    batch_size: BatchSize = 1,
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None,
    as_json: Json = False,
) -> None:
    """Stream the answer to PROMPT, or answer the prompts in --data."""
    if (prompt is None) == (data is None):
        raise typer.BadParameter("give either a PROMPT or --data.")
    with _running() as stdout:
        from paceline import pipelines
        from paceline.seqpack import read_prompts

        def show(text: str) -> None:
            print(printable(text), end="", file=stdout, flush=True)

        for answer in pipelines.generate(
            folder,
            read_prompts(data)[:limit] if data else [prompt or ""],
            draft=not no_draft,
            temperature=temperature,
            max_new_tokens=max_new_tokens,
            batch_size=batch_size,
            seed=seed,
            on_text=None if as_json else show,
        ):
            ending = "\n" if data else ""  # A blank line between answers.
            print(json.dumps(asdict(answer)) if as_json else ending, file=stdout, flush=True)


@app.command()
def bench(
    folder: Folder,
    data: Annotated[Path, Option(metavar="FILE", help=_DATA)],
    no_draft: NoDraft = False,
    temperature: Temperature = 0.0,
    max_new_tokens: MaxNewTokens = 128,
    limit: Limit = 10,
    batch_size: BatchSize = 1,
    as_json: Json = False,
) -> None:
    """Measure speed, acceptance and KL beside the original model."""
    with _running(), StageDisplay() as progress:
        from paceline import pipelines

        measured = pipelines.bench(
            folder,
            data,
            limit=limit,
            draft=not no_draft,
            temperature=temperature,
            max_new_tokens=max_new_tokens,
            batch_size=batch_size,
            progress=progress,
        )
    if as_json:
        print(json.dumps(measured.as_dict()))
    else:
        print_measurement(measured)


def main() -> None:
    app(prog_name="paceline")
