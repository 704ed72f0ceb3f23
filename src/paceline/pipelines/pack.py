"""`paceline pack`."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from paceline.pipelines.finding import open_tokenizer
from paceline.pipelines.progress import Progress, silent
from paceline.pipelines.tokenizing import fitted_examples
from paceline.seqpack import Data, Example, Overlong, TrainOn, plan


@dataclass(frozen=True)
class Packing:
    examples: int
    tokens: int
    supervised_tokens: int
    bins: int
    capacity: int
    efficiency: float  # the share of the bins' room that tokens fill
    histogram: list[dict[str, int]]  # how many `examples` have from `least` to `most` tokens
    notes: dict[str, int]  # what was left out or changed, and how often
    files: list[str]
    samples: list[list[dict[str, Any]]]  # stretches of `text`, each `trained` or not


def pack(
    data: Data,
    model: str | Path,
    *,
    capacity: int = 4096,
    overlong: Overlong = "split",
    columns: Mapping[str, str] | None = None,
    train_on: TrainOn = "assistant",
    template_arguments: Mapping[str, Any] | None = None,
    show: int = 0,
    progress: Progress = silent,
) -> Packing:
    """Tokenize `data` into the cache and plan its rows, as training would. No weights are read."""
    tokenizer, context = open_tokenizer(model)
    examples = fitted_examples(
        data,
        tokenizer,
        capacity,
        context,
        overlong,
        progress,
        columns=columns,
        train_on=train_on,
        template_arguments=template_arguments,
    )
    progress("Planning")
    bins, tokens = plan(examples.lengths, capacity).num_bins, int(examples.lengths.sum())
    notes = dict(examples.notes)
    if unscored := int((examples.scored_lengths == 0).sum()):
        notes["Samples with no answer to train on (--column completion=NAME maps one)"] = unscored
    return Packing(
        examples=len(examples),
        tokens=tokens,
        supervised_tokens=int(examples.scored_lengths.sum()),
        bins=bins,
        capacity=capacity,
        efficiency=tokens / max(bins * capacity, 1),
        histogram=_histogram(examples.lengths),
        notes=notes,
        files=list(map(str, examples.files)),
        samples=[_stretches(example, tokenizer) for example in islice(examples, show)],
    )


def _histogram(lengths: Any) -> list[dict[str, int]]:
    """Each range ends at a power of two.

    >>> [tuple(bar.values()) for bar in _histogram(np.array([3, 4, 9]))]
    [(3, 4, 2), (5, 8, 0), (9, 16, 1)]
    """
    counts = np.bincount(np.frexp(lengths - 1)[1])
    return [
        {"least": 2**power // 2 + 1, "most": 2**power, "examples": count}
        for power, count in enumerate(counts.tolist())
        if counts[: power + 1].any()
    ]


def _stretches(example: Example, tokenizer: PreTrainedTokenizerBase) -> list[dict[str, Any]]:
    ids, flags = example.input_ids.tolist(), [False, *example.loss_mask[1:].tolist()]
    stretches, end = [], 0
    for trained, run in groupby(flags):
        # A stretch decoded alone may lose its first space, or half of a character.
        start, end = end, end + len(list(run))
        lead = max(start - 4, 0)
        before, text = (str(tokenizer.decode(ids[lead:stop])) for stop in (start, end))
        shown = len(before.rstrip("\ufffd"))
        text = text if end == len(ids) else text.rstrip("\ufffd")
        stretches.append({"text": text[shown:], "trained": trained})
    return stretches
