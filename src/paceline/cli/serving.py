"""The commands that run a result."""

import json
from dataclasses import asdict
from typing import Annotated

import typer
from typer import Argument, Option

from paceline.cli.display import StageDisplay, print_measurement, printable
from paceline.cli.options import (
    DATA,
    BatchSize,
    Columns,
    Folder,
    Json,
    Limit,
    MaxNewTokens,
    NoDraft,
    Temperature,
    pairs,
)
from paceline.cli.running import running


def generate(
    folder: Folder,
    prompt: Annotated[str | None, Argument(metavar="[PROMPT]", help="A user's message.")] = None,
    data: Annotated[str | None, Option(metavar="FILE", help=DATA)] = None,
    columns: Columns = None,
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
    with running() as stdout:
        from paceline import pipelines
        from paceline.seqpack import read_prompts

        def show(text: str) -> None:
            print(printable(text), end="", file=stdout, flush=True)

        for answer in pipelines.generate(
            folder,
            [prompt or ""] if data is None else read_prompts(data, pairs(columns), limit),
            draft=not no_draft,
            temperature=temperature,
            max_new_tokens=max_new_tokens,
            batch_size=batch_size,
            seed=seed,
            on_text=None if as_json else show,
        ):
            ending = "\n" if data else ""  # A blank line between answers.
            print(json.dumps(asdict(answer)) if as_json else ending, file=stdout, flush=True)


def bench(
    folder: Folder,
    data: Annotated[str, Option(metavar="FILE", help=DATA)],
    columns: Columns = None,
    no_draft: NoDraft = False,
    temperature: Temperature = 0.0,
    max_new_tokens: MaxNewTokens = 128,
    limit: Limit = 10,
    batch_size: BatchSize = 1,
    as_json: Json = False,
) -> None:
    """Measure speed, acceptance and KL beside the original model."""
    with running(), StageDisplay() as progress:
        from paceline import pipelines

        measured = pipelines.bench(
            folder,
            data,
            columns=pairs(columns),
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
