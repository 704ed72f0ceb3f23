"""`paceline train` for a `diffusion` recipe."""

import logging
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from paceline.diffusion import diffusion_objective
from paceline.pipelines import random_diffusion
from paceline.pipelines.canvas_feeding import CanvasFeed
from paceline.pipelines.denoising import denoised
from paceline.pipelines.progress import Progress
from paceline.pipelines.recipe import DiffusionRecipe, Shape
from paceline.pipelines.run_folder import RunFolder
from paceline.pipelines.sft_run import Trained, fine_tune
from paceline.pipelines.source import DiffusionSource
from paceline.pipelines.sudoku import Puzzle, Sudoku, share_solved, write_puzzles
from paceline.seqpack import InputError, Prompt

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainedDiffusion(Trained):
    solved: float | None  # the share of the held-out puzzles, if the data is Sudoku


def run_diffusion(
    recipe: DiffusionRecipe, folder: RunFolder, overwrite: bool, progress: Progress
) -> TrainedDiffusion:
    game, held_out = Sudoku.named(recipe.data), list[Puzzle]()
    if game and recipe.eval_data:
        raise InputError("Sudoku makes its own held-out puzzles. Take eval_data out.")
    with TemporaryDirectory(prefix="paceline-") as name:
        scratch = Path(name)
        source = _source(recipe, scratch)
        folder.check(source.inputs)
        if game:
            progress("Making puzzles")
            held_out = game.held_out(recipe.eval_examples)
            splits = {"data": game.training(recipe.puzzles, recipe.seed), "eval_data": held_out}
            files = {k: [write_puzzles(v, scratch / f"{k}.jsonl")] for k, v in splits.items() if v}
            recipe = recipe.model_copy(update=files)
        feed = CanvasFeed.read(recipe, source, scratch, progress)
        trained = fine_tune(feed, diffusion_objective, source, folder, overwrite, progress)
    solved = _solved(trained.model, held_out, progress) if held_out else None
    return TrainedDiffusion(**vars(trained), solved=solved)


def _source(recipe: DiffusionRecipe, scratch: Path) -> DiffusionSource:
    if recipe.model != random_diffusion.NAME:
        if recipe.shape:
            _log.warning("shape is not used, since the model is not `random`.")
        return DiffusionSource.open(recipe.model).unquantized()
    if recipe.lora:
        raise InputError("A random model has nothing for LoRA to adapt. Name a model.")
    shape, folder = recipe.shape or Shape(), scratch / "model"
    return DiffusionSource.open(random_diffusion.write_random_model(shape, recipe.seed, folder))


def _solved(model: str, puzzles: list[Puzzle], progress: Progress) -> float:
    """By the export, as `paceline generate` would answer."""
    progress("Solving held-out puzzles")
    prompts = [Prompt.from_text(puzzle.question) for puzzle in puzzles]
    length = len(puzzles[0].answer) + 1
    answers = denoised(DiffusionSource.open(model), prompts, length, batch_size=32, seed=0)
    return share_solved(puzzles, [text for text, _ in answers])
