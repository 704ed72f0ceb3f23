"""A recipe's `quant` section: the quantizers, what trains inside them, and the objective."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch

from paceline import quant
from paceline.pipelines.candidate import packed
from paceline.pipelines.progress import Progress
from paceline.pipelines.recipe import DistillRecipe, Quant, TuningRecipe
from paceline.pipelines.run_folder import RunFolder
from paceline.pipelines.texts import first_tokens
from paceline.seqpack import Example, Objective, collate, sft_objective

_CALIBRATION_SHARE = 1 / 8  # of the tokens that are fitted to, which is all that ranges need


def quantize_once(
    model: Any,
    recipe: TuningRecipe,
    shuffled: Iterable[Example],
    dtype: torch.dtype,
    folder: RunFolder,
    progress: Progress,
) -> None:
    """A resumed run takes its quantizers from the folder."""
    if (folder.path / quant.QUANTIZERS).exists():
        quant.restore_quantizers(model, folder.path / quant.QUANTIZERS)
        return
    settings: Quant = recipe.quant  # type: ignore[assignment]
    examples = first_tokens(shuffled, settings.calibration_tokens)
    ranging = first_tokens(examples, settings.calibration_tokens * _CALIBRATION_SHARE)
    progress(f"Quantizing to {settings.format}")
    quant.quantize(model, settings.scheme, packed(ranging, model.device), dtype)
    if isinstance(recipe, DistillRecipe):  # Fine-tuning would move away from what was fitted.
        quant.fit(model, collate(examples, model.device), partial(progress, "Fitting the layers"))
    with folder.publishing() as staging:
        quant.save_quantizers(model, staging / quant.QUANTIZERS)


def choose_what_trains(model: Any, recipe: TuningRecipe) -> Objective[Any]:
    torch.manual_seed(recipe.seed)
    if isinstance(recipe, DistillRecipe) and not recipe.full_weights:
        quant.train_scales(model)
    if recipe.lora:
        quant.train_deltas(model, recipe.lora.rank, recipe.lora.alpha / recipe.lora.rank)
    distilling = isinstance(recipe, DistillRecipe)
    objective = quant.Distillation(model, recipe.trains_all) if distilling else sft_objective
    if recipe.trains_all:
        quant.train_all_weights(model)
    return objective
