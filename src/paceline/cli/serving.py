"""The commands that run a result."""

import json
import shlex
from contextlib import closing
from dataclasses import asdict
from typing import Annotated

import typer
from typer import Argument, Option

from paceline.cli.canvas_display import CanvasDisplay
from paceline.cli.display import StageDisplay, print_measurement, print_table, printable
from paceline.cli.options import (
    DATA,
    MODEL,
    AnyFolder,
    BatchSize,
    Columns,
    EngineName,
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
    top_k: Annotated[int, Option(min=0, help="Sample among so many tokens. 0 is all.")] = 0,
    top_p: Annotated[float, Option(help="Sample among the likeliest, up to this mass.")] = 1.0,
    max_new_tokens: MaxNewTokens = 256,
    limit: Limit = None,
    batch_size: BatchSize = 1,
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None,
    engine: EngineName = "auto",
    as_json: Json = False,
) -> None:
    """Stream the answer to PROMPT, or answer those in --data, with a draft or by diffusion."""
    if (prompt is None) == (data is None):
        raise typer.BadParameter("give either a PROMPT or --data.")
    with running() as stdout, closing(CanvasDisplay()) as canvas:
        from paceline import pipelines
        from paceline.seqpack import read_prompts

        def show(text: str) -> None:
            canvas.close()
            print(printable(text), end="", file=stdout, flush=True)

        for answer in pipelines.generate(
            folder,
            [prompt or ""] if data is None else read_prompts(data, pairs(columns), limit),
            draft=not no_draft,
            temperature=temperature,
            max_new_tokens=max_new_tokens,
            batch_size=batch_size,
            seed=seed,
            top_k=top_k,
            top_p=top_p,
            engine=engine,
            on_text=None if as_json else show,
            on_canvas=None if as_json else canvas,
        ):
            ending = "\n" if data else ""  # A blank line between answers.
            print(json.dumps(asdict(answer)) if as_json else ending, file=stdout, flush=True)


def bench(
    data: Annotated[list[str], Option(metavar="FILE", help=f"{DATA} Each is a category.")],
    folder: AnyFolder = None,
    url: Annotated[str | None, Option(help="A running vLLM server, in place of DIR.")] = None,
    columns: Columns = None,
    no_draft: NoDraft = False,
    temperature: Temperature = 0.0,
    max_new_tokens: MaxNewTokens = 128,
    limit: Annotated[
        int | None, Option(min=1, help="Prompts of each category. By default 10, or a batch.")
    ] = None,
    batch_size: Annotated[
        list[int] | None, Option(help="Prompts decoded at once: 1 by default. Repeat it for more.")
    ] = None,
    runs: Annotated[int, Option(min=1, help="Of each measurement, to show their spread.")] = 3,
    engine: EngineName = "auto",
    as_json: Json = False,
) -> None:
    """Measure speed, latency and acceptance, beside the original model."""
    with running(), StageDisplay() as progress:
        from paceline import pipelines

        result = pipelines.bench(
            folder,
            data,
            url=url,
            columns=pairs(columns),
            limit=limit,
            draft=not no_draft,
            temperature=temperature,
            max_new_tokens=max_new_tokens,
            batch_sizes=batch_size or [1],
            runs=runs,
            engine=engine,
            progress=progress,
        )
    if as_json:
        print(json.dumps(result.as_dict()))
        return
    if result.measurement:
        print_measurement(result.measurement)
    print_table(result.table)


def serve(
    words: Annotated[
        list[str], Argument(metavar="DIR [FLAGS]...", help="A result, then flags for `vllm serve`.")
    ],
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    allow_refit: Annotated[
        str | None,
        Option(metavar="BACKEND", help="Let any local caller replace the weights: nccl or ipc."),
    ] = None,
    show: Annotated[bool, Option("--print", help="Print the `vllm serve` line, and stop.")] = False,
) -> None:
    """Start vLLM's OpenAI-compatible server, with the tuned settings."""
    folder, *flags = words
    if folder.startswith("-"):
        raise typer.BadParameter("give DIR before vLLM's flags.")
    with running() as stdout:
        from paceline import pipelines

        if not show:
            pipelines.serve(folder, flags, host=host, allow_refit=allow_refit)
        command = pipelines.serve_command(folder, flags, host=host, allow_refit=allow_refit)
        from paceline.specdecode.launching import refit_switches

        switches = [f"{k}={v}" for k, v in refit_switches(allow_refit).items() if allow_refit]
        print(*switches, printable(shlex.join(command)), file=stdout)


def doctor(
    folder: AnyFolder = None,
    target: Annotated[str | None, Option(metavar="MODEL", help=MODEL)] = None,
    draft: Annotated[str | None, Option("--draft", metavar="DRAFT", help=MODEL)] = None,
    as_json: Json = False,
) -> None:
    """Check this machine, or a target and its draft, and name each problem with its remedy."""
    with running():
        from paceline import pipelines

        found = pipelines.doctor(folder, target=target, draft=draft)
    lines = [f"{name:16}{value}" for name, value in found.facts.items()] + [""]
    lines += [f"{'Error' if p.fatal else 'Warning'}: {p.message}" for p in found.problems]
    text = printable("\n".join(lines if found.problems else [*lines, "No problem found."]))
    print(json.dumps({"ok": found.ok, **asdict(found)}) if as_json else text)
    if not found.ok:
        raise typer.Exit(2)
