"""A GRPO step beside the same loop unquantized with no draft, and beside TRL's `GRPOTrainer`.

python benchmarks/online_step.py RECIPE --out DIR
python benchmarks/online_step.py RECIPE draft.adaptive=false --out DIR --only paceline frozen

Each side has the recipe's model, prompts, rewards, batch and lengths. TRL runs only the first
steps, which are the ones compared. `DIR/acceptance.svg` plots acceptance by step.
"""

import argparse
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from transformers import PrinterCallback, TrainerCallback

from paceline import pipelines
from paceline.pipelines.recipe_file import read_recipe
from paceline.pipelines.scoring import Scorer
from paceline.pipelines.source import Source
from paceline.pipelines.tasks import Tasks
from paceline.report.plots import by_step, svg_of
from stepping import DEVICE, now

CHANGES = {"paceline": [], "frozen": ["draft.train=false"], "plain": ["quant=null", "draft=null"]}
FIRST_STEPS = 4


def lines_of(folder: Path) -> list[dict[str, float]]:
    return list(map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()))


def paceline(recipe: Any, out: Path) -> dict[str, Any]:
    result = pipelines.train(recipe, out, overwrite=True)
    lines = lines_of(out)
    keys = [key for key in lines[0] if key.startswith("seconds/")]
    figures = {key: fmean(line[key] for line in lines[:FIRST_STEPS]) for key in keys}
    figures["seconds a step"] = sum(figures.values())
    figures["answer_tokens"] = fmean(line["answer_tokens"] for line in lines[:FIRST_STEPS])
    for key in ("rollout_tokens_per_second", "acceptance_length"):
        figures |= {key: fmean(line[key] for line in lines), f"last {key}": lines[-1][key]}
    rounded = {key: round(value, 2) for key, value in figures.items()}
    return rounded | {"held-out reward": [result.initial_eval_reward, result.eval_reward]}


def trl(recipe: Any, out: Path) -> dict[str, Any]:
    """With a group in each microbatch."""
    from datasets import Dataset
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer

    source, rollout, times = Source.open(recipe.model), recipe.rollout, list[float]()
    tasks, scorer = Tasks.read(recipe, source).train, Scorer.of(recipe.rewards, source.tokenizer)
    lengths: list[int] = []

    def reward(completion_ids: list[list[int]], item: list[int], **_: Any) -> list[float]:
        lengths.extend(map(len, completion_ids))
        return scorer([tasks[i] for i in item], completion_ids, len(times), recipe.steps).totals

    class Ticks(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            times.append(now())

        on_step_end = on_train_begin

    config = GRPOConfig(
        str(out),
        max_steps=FIRST_STEPS,
        learning_rate=recipe.learning_rate or recipe.default_rate,
        num_generations=rollout.group_size,
        per_device_train_batch_size=rollout.group_size,
        gradient_accumulation_steps=rollout.prompts,
        max_completion_length=rollout.max_new_tokens,
        temperature=rollout.temperature,
        beta=recipe.loss.kl,
        chat_template_kwargs=recipe.template_arguments,
        activation_checkpointing=recipe.activation_checkpointing,
        bf16=DEVICE.type == "cuda",
        use_cpu=DEVICE.type == "cpu",
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        report_to="none",
    )
    rows = [{"prompt": task.prompt.messages, "item": i} for i, task in enumerate(tasks)]
    lora = recipe.lora and LoraConfig(r=recipe.lora.rank, target_modules="all-linear")
    model = source.load(torch.float32).requires_grad_()
    parts = {"processing_class": source.tokenizer, "callbacks": [Ticks()], "peft_config": lora}
    trainer = GRPOTrainer(model, reward, config, Dataset.from_list(rows), **parts)
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return {"seconds a step": round(np.diff(times).mean(), 2), "answer_tokens": fmean(lengths)}


def main(given: argparse.Namespace) -> None:
    for side in given.only:
        recipe = read_recipe(given.recipe, [*given.overrides, *CHANGES.get(side, ())])
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            run = fresh.submit(trl if side == "trl" else paceline, recipe, given.out / side)
            print(json.dumps({"side": side} | run.result()), flush=True)
    series = {
        label: {line["step"]: line["acceptance_length"] for line in lines_of(given.out / side)}
        for side, label in {"paceline": "draft trained online", "frozen": "draft frozen"}.items()
        if side in given.only
    }
    if series:
        (given.out / "acceptance.svg").write_text(svg_of(partial(by_step, series=series)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--out", type=Path, required=True)
    sides = [*CHANGES, "trl"]
    parser.add_argument("--only", nargs="+", choices=sides, default=["paceline", "plain", "trl"])
    main(parser.parse_args())
