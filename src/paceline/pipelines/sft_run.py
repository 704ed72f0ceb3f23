"""`paceline train` for an `sft` or a `distill` recipe, and the run that `diffusion` shares."""

import gc
import logging
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from paceline import train as loop
from paceline.pipelines.feeding import Feed
from paceline.pipelines.machine import available_device, on_device, repeatable_on_a_cpu
from paceline.pipelines.progress import Progress
from paceline.pipelines.quantized_training import choose_what_trains, quantize_once
from paceline.pipelines.recipe import SftRecipe
from paceline.pipelines.run_folder import RunFolder
from paceline.pipelines.source import Source
from paceline.pipelines.trainee import Trainee
from paceline.seqpack import InputError, Objective, sft_objective

# A run goes on under new values of these. Any other change makes it another run.
_ADJUSTABLE = {"steps", "epochs", "eval_every", "save_every", "activation_checkpointing"}
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trained:
    model: str  # the folder of the exported checkpoint
    steps: int
    resumed_from: int
    loss: float | None
    eval_loss: float | None  # of the export, reloaded
    examples: int
    eval_examples: int


def run_sft(
    recipe: SftRecipe, source: Source, folder: RunFolder, overwrite: bool, progress: Progress
) -> Trained:
    feed = Feed.load(recipe, source, progress)
    return fine_tune(feed, sft_objective, source, folder, overwrite, progress)


def fine_tune(
    feed: Feed,
    objective: Objective[Any],
    source: Source,
    folder: RunFolder,
    overwrite: bool,
    progress: Progress,
) -> Trained:
    recipe = feed.recipe
    if source.base and recipe.lora and not recipe.quant:  # It would name a base without the first.
        raise InputError(f"{source.name} is an adapter. To add another, name the merged model.")
    folder.check([*feed.train.files, *feed.held_out.files])
    progress("Loading the model")
    trainee = Trainee.load(source, feed.recipe, available_device())
    identity = feed.recipe.model_dump(mode="json", exclude=_ADJUSTABLE)
    identity |= {
        "model": trainee.fingerprint,
        "data": feed.train.digest,
        "eval_data": feed.held_out.digest,
    }
    with folder.claimed(identity, overwrite):
        if recipe.quant:
            order = np.random.default_rng(recipe.seed).permutation(len(feed.train))
            texts, dtype = feed.train.select(order), source.stored_dtype
            quantize_once(trainee.model.eval(), recipe, texts, dtype, folder, progress)
            objective = choose_what_trains(trainee.model.train(), recipe)
        done, last = _fit(trainee, objective, feed, folder, progress)
        progress("Exporting")
        with folder.publishing() as staging:
            trainee.export(staging, quantized=recipe.quant is not None)
            trainee.model.eval()  # A distillation's teacher runs once more.
            del trainee
            gc.collect()
            loss = _reloaded_loss(source.open(staging / "model"), objective, feed)
    if loss is not None and loss > 1.02 * last.get("eval_loss", loss) + 0.01:
        _log.warning(
            "Rounding the export raised the held-out loss from %.4f to %.4f. Serve adapter/ on the "
            "original if there is one, or train for longer.",
            last["eval_loss"],
            loss,
        )
    model, counts = str(folder.path / "model"), (len(feed.train), len(feed.held_out))
    return Trained(model, feed.total_steps, done, last.get("loss"), loss, *counts)


def _reloaded_loss(export: Source, objective: Objective[Any], feed: Feed) -> float | None:
    model: Any = export.load_served()
    if not feed.held_out:
        return None
    model = on_device(model, available_device())
    return loop.evaluate(model, objective, feed.evaluation(model.device))


@repeatable_on_a_cpu()
def _fit(
    trainee: Trainee, objective: Objective[Any], feed: Feed, folder: RunFolder, progress: Progress
) -> tuple[int, Any]:
    """Returns the step that the run went on from, and its last line of metrics."""
    recipe, model, total = feed.recipe, trainee.model, feed.total_steps
    optimizer = trainee.optimizer(recipe)
    done = folder.resume(model, optimizer, total)

    def evaluation(name: str) -> dict[str, float]:
        if not feed.held_out:
            return {}
        return {name: loop.evaluate(model, objective, feed.evaluation(model.device))}

    warmup = total // 20 if recipe.warmup_steps is None else recipe.warmup_steps
    schedule = loop.Schedule(total, warmup_steps=max(warmup, 1))
    batches = feed.steps(done, model.device)
    steps = loop.train(model, objective, batches, [optimizer], schedule, recipe.max_grad_norm, done)
    progress("Training", 0)
    with closing(loop.MetricsLog(folder.path, done)) as log:
        figures = {} if done else evaluation("initial_eval_loss")
        for step in steps if done < total else ():
            figures |= step.figures | step.metrics
            if step.step == total or not step.step % recipe.eval_every:
                figures |= evaluation("eval_loss")
            log.write(step.step, figures)
            if step.step == total or not step.step % recipe.save_every:
                loop.save_checkpoint(folder.checkpoint, model, optimizer, step.step)
            note = f"step {step.step:,} of {total:,}, loss {step.loss:.3f}"
            progress("Training", (step.step - done) / (total - done), note)
            figures = {}
    return done, log.last
