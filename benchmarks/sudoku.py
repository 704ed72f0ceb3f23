"""Sudoku by diffusion, beside an autoregressive model of the same size and time to train.

    python benchmarks/sudoku.py recipes/diffusion-sudoku6.yaml --minutes 45

The peer is transformers' Gemma 4 with the same layers, start, puzzles, optimizer and schedule. It
trains on plain batches and decodes greedily.
"""

import argparse
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import Gemma4ForCausalLM, Gemma4TextConfig

from paceline import train as loop
from paceline.diffusion import diffusion_objective, sample
from paceline.pipelines.canvas_feeding import CanvasFeed
from paceline.pipelines.feeding import Feed
from paceline.pipelines.progress import silent
from paceline.pipelines.random_diffusion import soften, text_settings, write_random_model
from paceline.pipelines.recipe_file import read_recipe
from paceline.pipelines.source import DiffusionSource
from paceline.pipelines.sudoku import Sudoku, share_solved, write_puzzles
from paceline.pipelines.trainee import Trainee
from paceline.seqpack import ObjectiveResult, PackedBatch, Prompt
from stepping import DEVICE


def next_token_objective(model: Any, batch: PackedBatch) -> ObjectiveResult:
    ids, labels = (x.view(len(batch.lengths), -1) for x in (batch.input_ids, batch.labels))
    count = torch.tensor(len(batch.scored), device=ids.device)
    return ObjectiveResult(model(ids, labels=labels, use_cache=False).loss * count, count, {})


def autoregressive_twin(recipe: Any) -> Any:
    experts: Any = {
        "enable_moe_block": True,
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 0,
    }
    config = Gemma4TextConfig(**text_settings(recipe.shape) | experts, final_logit_softcapping=30.0)
    torch.manual_seed(recipe.seed)
    soften(model := Gemma4ForCausalLM(config))
    return model


def compare(recipe: Any, minutes: float, scratch: Path) -> None:
    game = Sudoku.named(recipe.data)
    assert game, "The recipe's data must be Sudoku."
    held_out, training = (
        game.held_out(recipe.eval_examples),
        game.training(recipe.puzzles, recipe.seed),
    )
    data = {"data": [write_puzzles(training, scratch / "train.jsonl")], "eval_examples": 0}
    source = DiffusionSource.open(write_random_model(recipe.shape, recipe.seed, scratch / "model"))
    feed = CanvasFeed.read(recipe.model_copy(update=data), source, scratch, silent)
    trainee, end = Trainee.load(source, recipe, DEVICE), source.tokenizer.eos_token_id
    prompts = [source.encode(Prompt.from_text(puzzle.question)) for puzzle in held_out]
    length, batch = len(held_out[0].answer) + 1, len(next(feed.rows(feed.train)))

    def denoise(model: Any, rows: list[list[int]]) -> Any:
        return sample(model, rows, stop_tokens={end}, max_new_tokens=length)

    def decode(model: Any, rows: list[list[int]]) -> Any:
        ids = torch.tensor(rows, device=DEVICE)
        return model.generate(ids, max_new_tokens=length, do_sample=False)[:, ids.shape[1] :]

    def run(
        name: str,
        model: Any,
        objective: Any,
        steps: Iterable[Sequence[PackedBatch]],
        answer: Callable[[Any, list[list[int]]], Any],
    ) -> None:
        optimizer = replace(trainee, model=model.to(DEVICE)).optimizer(recipe)
        schedule, started = loop.Schedule(10**9, 60 * minutes, warmup_steps=60), time.monotonic()
        *_, last = loop.train(model, objective, steps, [optimizer], schedule)
        took, groups = time.monotonic() - started, range(0, len(prompts), 32)
        answers = [x for first in groups for x in answer(model.eval(), prompts[first : first + 32])]
        solved = share_solved(held_out, source.tokenizer.batch_decode(answers, True))
        print(
            f"{name}: {model.num_parameters() / 1e6:.2f}M parameters, {last.step:,} steps "
            f"of {batch} in {took / 60:.1f} minutes, {solved:.1%} of {len(held_out)} solved",
            flush=True,
        )

    as_many = feed.recipe.model_copy(update={"capacity": batch * len(feed.train[0])})
    plain = Feed(as_many, feed.train, feed.held_out).steps(0, DEVICE)
    run("Diffusion", trainee.model, diffusion_objective, feed.steps(0, DEVICE), denoise)
    run("Autoregressive", autoregressive_twin(recipe), next_token_objective, plain, decode)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--minutes", type=float, default=45, help="for each model to train")
    given = parser.parse_args()
    with TemporaryDirectory() as folder:
        compare(read_recipe(given.recipe, given.overrides), given.minutes, Path(folder))
