"""A recipe's data, as the batches of each step and of an evaluation."""

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, count, islice
from pathlib import Path

import numpy as np
import torch

from paceline.pipelines.progress import Progress
from paceline.pipelines.recipe import SftRecipe
from paceline.pipelines.source import Source
from paceline.pipelines.tokenizing import fitted_examples
from paceline.seqpack import (
    Examples,
    InputError,
    PackedBatch,
    Rewrite,
    collate,
    find_files,
)

HELD_OUT_SHARE = 0.05
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Feed:
    recipe: SftRecipe
    train: Examples
    held_out: Examples

    @classmethod
    def load(cls, recipe: SftRecipe, source: Source, progress: Progress) -> "Feed":
        return cls(recipe, *read_splits(recipe, source, progress))

    @cached_property
    def total_steps(self) -> int:
        if self.recipe.steps:
            return self.recipe.steps
        rows = sum(1 for _ in self.rows(self.train))
        return math.ceil((self.recipe.epochs or 1) * rows / self.recipe.rows_per_step)

    def steps(self, done: int, device: torch.device) -> Iterator[list[PackedBatch]]:
        recipe, one_pass = self.recipe, partial(self.rows, self.train)
        for step, rows in enumerate(
            seeded_steps(one_pass, recipe.seed, recipe.rows_per_step, done), done
        ):
            yield list(self.batches(self.train, rows, step, device))

    def evaluation(self, device: torch.device) -> Iterator[PackedBatch]:
        return self.batches(self.held_out, list(self.rows(self.held_out)), None, device)

    def rows(self, examples: Examples, seed: int | None = None) -> Iterator[list[int]]:
        return examples.rows(self.recipe.capacity, seed)

    def batches(
        self, examples: Examples, rows: list[list[int]], step: int | None, device: torch.device
    ) -> Iterator[PackedBatch]:
        """`step` is None in an evaluation."""
        return (collate([examples[item] for item in row], device) for row in rows)


def read_splits(
    recipe: SftRecipe,
    source: Source,
    progress: Progress,
    rewrite: Callable[[list[Path]], Rewrite] | None = None,
) -> tuple[Examples, Examples]:
    """The examples to train on, and those held out."""

    def read(names: list[str], without: Examples | None = None) -> Examples:
        taken = {path.resolve() for path in without.files} if without else set()
        files = [path for path in find_files(names) if path.resolve() not in taken]
        if not files:
            raise InputError("eval_data names all the files of data. Hold some apart.")
        examples = fitted_examples(
            files,
            source.tokenizer,
            recipe.capacity,
            source.context,
            recipe.overlong,
            progress,
            columns=recipe.columns,
            train_on=recipe.train_on,
            template_arguments=recipe.template_arguments,
            rewrite=rewrite and rewrite(files),
        )
        rows = source.config.get_text_config().vocab_size
        if len(source.tokenizer) > rows and examples.tokens.max() >= rows:
            raise InputError(
                f"The data has token {examples.tokens.max()}, but {source.name} has embeddings "
                f"for only {rows}. Resize them to fit its tokenizer."
            )
        return _scored_only(examples, ", ".join(names))

    given = read(recipe.eval_data) if recipe.eval_data else None
    train = read(recipe.data, without=given)
    order = np.random.default_rng(0).permutation(len(given or train))
    if given:
        return train, given.select(order[: recipe.eval_examples])
    held = min(recipe.eval_examples, int(len(train) * HELD_OUT_SHARE))
    return train.select(np.sort(order[held:])), train.select(order[:held])


def seeded_steps(
    one_pass: Callable[[int], Iterator[list[int]]], seed: int, rows_per_step: int, done: int
) -> Iterator[list[list[int]]]:
    """Each step's rows, packed anew for each pass.

    They and torch's generator depend on the seed and the step alone.
    """
    passes = (one_pass(seed << 32 | number) for number in count())
    rows = islice(chain.from_iterable(passes), done * rows_per_step, None)
    for step in count(done):
        torch.manual_seed(int(np.random.default_rng([seed, step]).integers(2**32)))
        yield list(islice(rows, rows_per_step))


def _scored_only(examples: Examples, name: str) -> Examples:
    scored, notes = examples.select(examples.scored_lengths > 0), dict(examples.notes)
    if len(scored) < len(examples):
        notes["Samples with no answer to train on, left out"] = len(examples) - len(scored)
    listed = [f"{note}: {number:,}" for note, number in notes.items()]
    if not scored:
        raise InputError(
            f"{name} has nothing to train on. {'. '.join(listed)}. Raise the capacity, or name "
            "the answers' column with columns.completion=NAME."
        )
    for line in listed:
        _log.warning("%s: %s", name, line)
    return scored
