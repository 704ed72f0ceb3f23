"""An online recipe's prompts, each with the columns that its rewards read."""

import hashlib
import json
import logging
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from paceline.pipelines.feeding import HELD_OUT_SHARE
from paceline.pipelines.recipe import OnlineRecipe
from paceline.pipelines.source import Source
from paceline.seqpack import InputError, Prompt, find_files, stream_prompts
from paceline.seqpack.data.files import read_file
from paceline.seqpack.data.messages import has_roles

GENERATED = "generated:largest"
_GENERATED_COUNT = 4000
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Task:
    prompt: Prompt
    tokens: list[int]
    shown: Any  # what a reward gets as the prompt: messages if the row has them, or else text
    columns: dict[str, Any]


@dataclass(frozen=True)
class Tasks:
    """No held-out prompt is trained on."""

    train: list[Task]
    held_out: list[Task]
    files: list[Path]

    @classmethod
    def read(cls, recipe: OnlineRecipe, source: Source) -> "Tasks":
        files = [] if recipe.data == [GENERATED] else find_files(recipe.data)
        others = find_files(recipe.eval_data) if recipe.eval_data else []
        train = _usable(_rows(files, recipe) if files else _generated(), recipe, source)
        pool = _usable(_rows(others, recipe), recipe, source) if others else train
        most = min(recipe.eval_examples, len(pool) if others else int(len(pool) * HELD_OUT_SHARE))
        held_out = [pool[i] for i in np.random.default_rng(0).permutation(len(pool))[:most]]
        taken = {tuple(task.tokens) for task in (pool if others else held_out)}
        if not (train := [task for task in train if tuple(task.tokens) not in taken]):
            raise InputError("Every prompt is also held out. Give data more different prompts.")
        return cls(train, held_out, [*files, *others])

    def digest(self, held_out: bool) -> str:
        """Of the prompts alone, so that a run goes on once a row's faulty answer is mended."""
        tokens = [task.tokens for task in (self.held_out if held_out else self.train)]
        return hashlib.sha256(json.dumps(tokens).encode()).hexdigest()

    def one_pass(self, seed: int) -> Iterator[list[int]]:
        return ([i] for i in np.random.default_rng(seed).permutation(len(self.train)).tolist())


def _rows(files: Sequence[Path], recipe: OnlineRecipe) -> Iterator[tuple[Prompt, dict[str, Any]]]:
    rows = {origin: row for file in files for origin, row in read_file(file)}
    return ((prompt, rows[prompt.origin]) for prompt in stream_prompts(files, recipe.columns))


def _generated() -> Iterator[tuple[Prompt, dict[str, Any]]]:
    pick = random.Random(0)
    for number in range(1, _GENERATED_COUNT + 1):
        *others, last = numbers = pick.sample(range(10, 100), 4)
        text = f"Which number is the largest: {', '.join(map(str, others))} or {last}?"
        origin = f"{GENERATED}, prompt {number}"
        yield replace(Prompt.from_text(text), origin=origin, answer=str(max(numbers))), {}


def _usable(
    rows: Iterator[tuple[Prompt, dict[str, Any]]], recipe: OnlineRecipe, source: Source
) -> list[Task]:
    context = min(source.config.get_text_config().max_position_embeddings, recipe.capacity)
    longest, tasks = context - recipe.rollout.max_new_tokens, []
    for prompt, row in rows:
        shown = prompt.messages if any(map(has_roles, row.values())) else prompt.text
        columns = {k: v for k, v in row.items() if k not in ("prompt", "completion")}
        if "answer" not in columns or "completion" in recipe.columns:
            columns["answer"] = prompt.answer
        tasks.append(Task(prompt, source.encode(prompt), shown, columns))
    if not (usable := [task for task in tasks if len(task.tokens) <= longest]):
        raise InputError(
            f"No prompt leaves room for rollout.max_new_tokens within {context:,} tokens. "
            "Lower it, or raise the capacity."
        )
    if left := len(tasks) - len(usable):
        _log.warning("Prompts of over %s tokens, left out: %s", f"{longest:,}", f"{left:,}")
    source.check_prompts([task.tokens for task in usable])
    return usable
