"""`paceline train`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from paceline.pipelines.diffusion_run import run_diffusion
from paceline.pipelines.draft_run import run_draft
from paceline.pipelines.machine import explaining_failures
from paceline.pipelines.online_run import run_online
from paceline.pipelines.progress import Progress, silent
from paceline.pipelines.recipe import DiffusionRecipe, DraftRecipe, OnlineRecipe, Recipe, SftRecipe
from paceline.pipelines.recipe_file import read_recipe
from paceline.pipelines.run_folder import ONLINE, RunFolder
from paceline.pipelines.sft_run import run_sft
from paceline.pipelines.source import Source
from paceline.seqpack import InputError

_SAVING_MEMORY = {
    "sft": "Set activation_checkpointing=true, lower the capacity, or train with lora.rank=16.",
    "distill": "Set activation_checkpointing=true, or lower capacity or quant.calibration_tokens.",
    "draft": "Lower the capacity, or name a quantized model.",
}
_SAVING_MEMORY["diffusion"] = _SAVING_MEMORY[ONLINE] = _SAVING_MEMORY["sft"]


def train(
    recipe: str | Path | Recipe,
    out: str | Path,
    overrides: Sequence[str] = (),
    *,
    overwrite: bool = False,
    progress: Progress = silent,
) -> Any:
    """Run a recipe, or go on with it from the checkpoint in `out`. `overrides` apply to a file.

    Returns a `Trained`, a `TrainedOnline`, a `TrainedDiffusion` or a `TrainedDraft`.
    """
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise InputError("`paceline train` runs in one process. Start it without torchrun.")
    if not isinstance(recipe, Recipe):
        recipe = read_recipe(recipe, overrides)
    elif overrides:
        raise InputError("Overrides apply to a recipe's file. Set them on the object instead.")
    kind = ONLINE if isinstance(recipe, OnlineRecipe) else recipe.kind
    folder = RunFolder(Path(out).expanduser().resolve(), kind)
    for name in [*recipe.data, *(getattr(recipe, "eval_data", None) or ())]:
        if folder.path.is_relative_to(os.path.realpath(os.path.expanduser(name))):  # noqa: PTH111
            raise InputError(f"The run's own files would count as data. Put --out outside {name}.")
    with explaining_failures("Lower learning_rate, and start again.", _SAVING_MEMORY[kind]):
        if isinstance(recipe, DiffusionRecipe):
            return run_diffusion(recipe, folder, overwrite, progress)
        source = Source.open(recipe.model)
        folder.check(source.inputs)
        if isinstance(recipe, DraftRecipe):
            return run_draft(recipe, source, folder, overwrite, progress)
        if isinstance(recipe, OnlineRecipe):
            return run_online(recipe, source.unquantized(), folder, overwrite, progress)
        assert isinstance(recipe, SftRecipe)
        return run_sft(recipe, source.unquantized(), folder, overwrite, progress)
