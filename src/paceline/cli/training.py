"""The commands that prepare data and train on it."""

import json
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from paceline.cli.display import StageDisplay, printable
from paceline.cli.options import DATA, MODEL, Columns, Json, TemplateArguments, pairs, typed_pairs
from paceline.cli.packing_display import print_packing
from paceline.cli.running import running


def pack(
    data: Annotated[list[str], Argument(metavar="DATA...", help=DATA)],
    model: Annotated[str, Option(metavar="NAME", help=f"{MODEL} Its weights are not read.")],
    capacity: Annotated[int, Option(min=2, help="Tokens in a packed row.")] = 4096,
    overlong: Annotated[
        Literal["split", "drop", "truncate", "error"],
        Option(help="For a sample over the capacity. split cuts up text, and leaves a chat out."),
    ] = "split",
    train_on: Annotated[
        Literal["assistant", "last", "all"],
        Option(help="Every answer of a chat, only its last, or every token."),
    ] = "assistant",
    columns: Columns = None,
    template_arguments: TemplateArguments = None,
    show: Annotated[int, Option(min=0, metavar="N", help="Print the first N samples.")] = 0,
    as_json: Json = False,
) -> None:
    """Tokenize and pack DATA. Show the efficiency, and which tokens are trained on."""
    mapped, arguments = pairs(columns), typed_pairs(template_arguments)
    with running(), StageDisplay() as progress:
        from paceline import pipelines

        packing = pipelines.pack(
            data,
            model,
            capacity=capacity,
            overlong=overlong,
            columns=mapped,
            train_on=train_on,
            template_arguments=arguments,
            show=show,
            progress=progress,
        )
    if as_json:
        print(json.dumps(asdict(packing)))
    else:
        print_packing(packing)


def train(
    recipe: Annotated[Path, Argument(metavar="RECIPE.yaml", help="What to train, and on what.")],
    out: Annotated[Path, Option(metavar="DIR", help="A new folder, or a run to go on with.")],
    overrides: Annotated[
        list[str] | None, Argument(metavar="[KEY=VALUE]...", help="As in steps=50 lora.rank=8.")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Delete an earlier run.")] = False,
    as_json: Json = False,
) -> None:
    """Fine-tune, distil, run RL or train a draft. A stopped run goes on from its checkpoint."""
    with running(), StageDisplay() as progress:
        from paceline import pipelines

        result = pipelines.train(
            recipe, out, overrides or (), overwrite=overwrite, progress=progress
        )
    if as_json:
        print(json.dumps(asdict(result)))
        return
    resumed = f", going on from step {result.resumed_from:,}" if result.resumed_from else ""
    print(f"Trained {result.steps:,} steps on {result.examples:,} examples{resumed}")
    if isinstance(result, pipelines.TrainedDraft):
        print(
            f"Acceptance length on {result.eval_examples:,} held-out examples: "
            f"{result.acceptance_length:.2f}, at {result.guesses} guesses"
        )
        print(printable(f"Draft:  {result.draft}\nTarget: {result.target}"))
        return
    if isinstance(result, pipelines.TrainedOnline):
        if result.eval_reward is not None:
            print(
                f"Reward on {result.eval_examples:,} held-out prompts: {result.eval_reward:.3f}, "
                f"from {result.initial_eval_reward:.3f}"
            )
        print(printable(f"Report: {result.folder}/report.html"))
        print(printable(f"Serve:  {shlex.join(['paceline', 'serve', result.folder])}"))
        return
    if result.eval_loss is not None:
        print(f"Loss on {result.eval_examples:,} held-out examples: {result.eval_loss:.4f}")
    if isinstance(result, pipelines.TrainedDiffusion) and result.solved is not None:
        print(f"Held-out puzzles solved: {result.solved:.1%}")
    print(printable(f"Model: {result.model}"))
