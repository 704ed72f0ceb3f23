"""Packing for transformers' `Trainer`."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from paceline.seqpack.batch import Example, collate
from paceline.seqpack.data.tokens import tokens_of
from paceline.seqpack.models import model_inputs, prepare_for_packing

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class PackingCollator:
    """Puts each batch in one row with no padding: `Trainer(data_collator=PackingCollator(model))`.

    It takes `Example`s, or rows with `input_ids` and, unless every token is learned, `labels`.
    A mask column works too, but only with the Trainer's `remove_unused_columns=False`.
    """

    def __init__(self, model: "PreTrainedModel") -> None:
        prepare_for_packing(model)
        self.config = model.config  # Not the model, which a loader's workers would copy.

    def __call__(self, rows: Sequence[Example | Mapping[str, Any]]) -> dict[str, Any]:
        batch = collate([row if isinstance(row, Example) else _example(row) for row in rows])
        return model_inputs(self.config, batch) | {"labels": batch.labels[None]}


def _example(row: Mapping[str, Any]) -> Example:
    tokens = tokens_of(row, "A row of the batch")
    return Example(torch.tensor(tokens.ids), torch.tensor(tokens.mask))
