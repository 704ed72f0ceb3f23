"""`paceline train` for a `draft` recipe."""

import gc
import hashlib
import json
import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import PreTrainedModel

from paceline import train as loop
from paceline.draft import load_draft, save_draft
from paceline.pipelines.answering import Answering, answer
from paceline.pipelines.answers import Answers
from paceline.pipelines.design import Design
from paceline.pipelines.feeding import Feed
from paceline.pipelines.machine import default_device, has_compiler
from paceline.pipelines.progress import Progress
from paceline.pipelines.prompts import load_prompts
from paceline.pipelines.recipe import DraftRecipe, SftRecipe
from paceline.pipelines.run_folder import ANSWERS, RunFolder, fingerprint
from paceline.pipelines.source import Source
from paceline.pipelines.student import Student
from paceline.seqpack import InputError, find_files

_ADJUSTABLE = {"steps", "epochs", "eval_every"}
_DECIDE_ANSWERS = ("model", "data", "answers", "max_new_tokens", "states_gb", "device")
_EPOCHS = 2


@dataclass(frozen=True)
class TrainedDraft:
    draft: str  # the folder of the best checkpoint
    target: str
    steps: int
    resumed_from: int
    acceptance_length: float  # of the export, reloaded, on the held-out answers
    guesses: int
    examples: int
    eval_examples: int
    too_little_data: str | None


def run_draft(
    recipe: DraftRecipe, source: Source, folder: RunFolder, overwrite: bool, progress: Progress
) -> TrainedDraft:
    source = replace(source.for_engine(), template_arguments=recipe.template_arguments)
    design, device = Design.of(recipe, source.config), default_device()
    folder.check([*find_files(recipe.data), *([design.start] if design.start else [])])
    given, prompts, digest = _read(recipe, source, progress)
    progress("Loading the target")
    source.download()
    target = source.load_served()
    identity = recipe.model_dump(mode="json", exclude=_ADJUSTABLE)
    identity |= {"model": fingerprint(target.state_dict().values()), "data": digest}
    identity["device"] = device.type  # The draft's default shape depends on it.
    identity[ANSWERS] = [*design.taps, *(identity[key] for key in _DECIDE_ANSWERS)]
    if design.start:
        identity["start"] = fingerprint(load_draft(design.start, target).parameters())

    with folder.claimed(identity, overwrite):
        verifier = str(folder.path / "target") if source.base else source.name
        with folder.publishing() as staging:
            if source.base and not (folder.path / "target").exists():
                source.save(target, staging / "target")
            if not (given or (folder.path / ANSWERS).exists()):
                _answer(source, target, prompts, design, progress).save(staging / ANSWERS)
        gc.collect()
        answers = given or Answers.load(folder.path / ANSWERS)
        answers = replace(answers, prompts_ran_out=bool(given) or len(prompts) < recipe.prompts)
        progress("Training", 0)
        student = Student(
            target, design, answers, prompts, device, prime=not folder.checkpoint.exists()
        )
        notice = student.shortage("Raise prompts")

        def export() -> None:
            with folder.publishing() as staging:
                save_draft(student.draft, staging / "draft", verifier, target, student.guesses)

        rows = (recipe.epochs or _EPOCHS) * student.rows_per_pass
        total = recipe.steps or math.ceil(rows / recipe.rows_per_step)
        done = _fit(student, recipe, total, folder, export, progress)
        student.draft = load_draft(folder.path / "draft", target).to(device, torch.float32)
        return TrainedDraft(
            draft=str(folder.path / "draft"),
            target=verifier,
            steps=total,
            resumed_from=done,
            acceptance_length=student.acceptance_length(),
            guesses=student.guesses,
            examples=len(answers.train),
            eval_examples=len(answers.held_out),
            too_little_data=notice,
        )


def _read(
    recipe: DraftRecipe, source: Source, progress: Progress
) -> tuple[Answers | None, list[list[int]], str]:
    """The data's own answers or its prompts, and a hash of them."""
    if recipe.answers == "data":
        shared = recipe.model_dump(include={"model", "data", "columns", "template_arguments"})
        shared |= {"capacity": recipe.capacity} if recipe.capacity else {}
        feed = Feed.load(SftRecipe(**shared, eval_examples=64), source, progress)
        if not feed.held_out:
            raise InputError(f"The data has {len(feed.train)} answers, too few to hold any out.")
        return Answers(feed.train, feed.held_out), [], feed.train.digest
    read = load_prompts(recipe.data, source, recipe.prompts, recipe.columns)
    prompts = read.held_out + read.train
    return None, prompts, hashlib.sha256(json.dumps(prompts).encode()).hexdigest()


def _answer(
    source: Source,
    target: PreTrainedModel,
    prompts: list[list[int]],
    design: Design,
    progress: Progress,
) -> Answers:
    progress("Starting the engine")
    recipe: Any = design.settings
    engine = source.engine(target, None, default_device(), has_compiler())
    job = Answering(design.taps, recipe.states_gb, rounds=1, max_new_tokens=recipe.max_new_tokens)
    return answer(engine, prompts, job, progress)


def _fit(
    student: Student,
    recipe: DraftRecipe,
    total: int,
    folder: RunFolder,
    export: Callable[[], None],
    progress: Progress,
) -> int:
    """Export whenever the held-out acceptance is the best so far. Returns the step resumed from."""
    done = folder.resume(student.draft, student.optimizer, total)
    with closing(loop.MetricsLog(folder.path, done)) as log:
        names = ("initial_acceptance_length", "acceptance_length")
        seen = [line[name] for line in log.earlier for name in names if name in line]
        figures: dict[str, float] = {}

        def evaluate(name: str) -> None:
            seen.append(student.acceptance_length())
            figures[name] = seen[-1]
            if seen[-1] == max(seen):
                export()

        if not done:
            loop.save_checkpoint(folder.checkpoint, student.draft, student.optimizer, 0)
            evaluate(names[0])
        warmup = total // 50 if recipe.warmup_steps is None else recipe.warmup_steps
        schedule = loop.Schedule(total, warmup_steps=max(warmup, 1))
        for step in student.steps(schedule, done) if done < total else ():
            figures |= step.figures | step.metrics
            if due := step.step == total or not step.step % recipe.eval_every:
                evaluate(names[1])
            log.write(step.step, figures)
            if due:
                loop.save_checkpoint(folder.checkpoint, student.draft, student.optimizer, step.step)
            note = f"step {step.step:,} of {total:,}, held-out acceptance {seen[-1]:.2f}"
            progress("Training", (step.step - done) / (total - done), note)
            figures.clear()
    return done
