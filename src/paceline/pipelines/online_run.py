"""`paceline train` for a `grpo` recipe, or a `distill` recipe with rollouts."""

import math
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from paceline import train as loop
from paceline.draft import Draft, load_draft, save_draft
from paceline.pipelines.design import Design
from paceline.pipelines.experience import DistillExperience, GrpoExperience, teacher_source
from paceline.pipelines.machine import repeatable_on_a_cpu
from paceline.pipelines.online_draft import first_draft
from paceline.pipelines.online_loop import OnlineLoop
from paceline.pipelines.output import Optimized
from paceline.pipelines.policy import Policy
from paceline.pipelines.progress import Progress
from paceline.pipelines.recipe import GrpoRecipe, OnlineRecipe
from paceline.pipelines.rollouts import Rollouts, runner_for
from paceline.pipelines.run_folder import ONLINE, RunFolder, fingerprint
from paceline.pipelines.scoring import Scorer
from paceline.pipelines.source import Source
from paceline.pipelines.student import objective_of, rate_of
from paceline.pipelines.tasks import Tasks
from paceline.pipelines.trainee import Trainee
from paceline.report import OnlineReport, Sample, write_online_report
from paceline.train.learner import Learner, LearnerObjective

# A run goes on under new values of these. Any other change makes it another run.
_ADJUSTABLE: Any = dict.fromkeys(
    ("steps", "epochs", "eval_every", "save_every", "activation_checkpointing"), True
) | {"rollout": {"engine", "gpus", "gpu_share", "batch_size"}}
_SAMPLES = 6


@dataclass(frozen=True)
class TrainedOnline:
    folder: str  # which `paceline serve` takes
    steps: int
    resumed_from: int
    initial_eval_reward: float | None
    eval_reward: float | None
    acceptance_length: float  # in the last step's rollouts
    examples: int
    eval_examples: int


def run_online(
    recipe: OnlineRecipe, source: Source, folder: RunFolder, overwrite: bool, progress: Progress
) -> TrainedOnline:
    source = replace(source.for_engine(), template_arguments=recipe.template_arguments)
    runner, teacher = runner_for(recipe.rollout), teacher_source(recipe, source)
    design = Design.of(recipe.draft, source.config) if recipe.draft else None
    scorer = Scorer.of(recipe.rewards, source.tokenizer)
    progress("Reading the prompts")
    tasks = Tasks.read(recipe, source)
    start = design.start if design else None
    folder.check([*tasks.files, *(teacher.inputs if teacher else ()), *([start] if start else ())])
    progress("Loading the model")
    trainee = Trainee.load(source, recipe, runner.device)
    identity = recipe.model_dump(mode="json", exclude=_ADJUSTABLE)
    identity |= {"kind": ONLINE, "objective": recipe.kind, "model": trainee.fingerprint}
    identity |= {"data": tasks.digest(False), "eval_data": tasks.digest(True)}
    identity["rewards"] = [[x.name, x.weight, x.arguments] for x in recipe.rewards]
    if start:
        identity["draft"]["start"] = fingerprint(load_draft(start, trainee.model).parameters())
    longest = max(len(task.tokens) for task in tasks.train + tasks.held_out)
    total = recipe.steps or math.ceil(
        (recipe.epochs or 1) * len(tasks.train) / recipe.rollout.prompts
    )

    with folder.claimed(identity, overwrite), folder.scratch() as scratch:
        policy = Policy.start(trainee, recipe, tasks, folder, progress)
        experience = (
            GrpoExperience(recipe, policy)
            if isinstance(recipe, GrpoRecipe)
            else DistillExperience(recipe, policy, teacher)
        )
        outline = replace(policy.outline(scratch), method=design.method if design else "eagle3")

        def opened(draft: Draft | None = None) -> AbstractContextManager[Rollouts]:
            return Rollouts.opened(runner, outline, policy, draft, recipe, longest)

        draft = None
        if design:
            draft = first_draft(design, policy, tasks, opened, folder, outline.draft, progress)
        learner, objective, optimizer = _learning(recipe, policy, experience.loss, draft)
        done = folder.resume(learner, optimizer, total)
        progress("Starting the engine")
        with opened(draft) as rollouts, repeatable_on_a_cpu():
            online = OnlineLoop(recipe, tasks, scorer, rollouts, experience, total)
            lines = _fit(online, learner, objective, optimizer, done, folder, progress)
            samples = _samples(online)
        progress("Exporting")
        result = _export(policy, draft, recipe, folder, lines, samples)
    initial, last = lines[0].get("initial_eval_reward"), lines[-1]
    counts = len(tasks.train), len(tasks.held_out)
    figures = initial, last.get("eval_reward"), last["acceptance_length"]
    return TrainedOnline(str(result.folder), total, done, *figures, *counts)


def _learning(
    recipe: OnlineRecipe, policy: Policy, loss: Any, draft: Draft | None
) -> tuple[Learner, LearnerObjective, torch.optim.Optimizer]:
    optimizer, settings = policy.trainee.optimizer(recipe), recipe.draft
    if not (draft and settings and settings.train):
        return Learner(policy.model), LearnerObjective(loss), optimizer
    trained = [p for p in draft.parameters() if p.requires_grad]
    rate = settings.learning_rate or rate_of(draft, refreshing=True)
    optimizer.add_param_group({"params": trained, "lr": rate, "weight_decay": 0.0})
    objective = LearnerObjective(loss, partial(objective_of, draft, policy.model, settings))
    return Learner(policy.model, draft), objective, optimizer


def _fit(
    online: OnlineLoop,
    learner: Learner,
    objective: LearnerObjective,
    optimizer: torch.optim.Optimizer,
    done: int,
    folder: RunFolder,
    progress: Progress,
) -> list[dict[str, float]]:
    """Returns every step's figures."""
    recipe, total = online.recipe, online.total
    progress("Training", 0)
    with closing(loop.MetricsLog(folder.path, done)) as log:
        lines, first = log.earlier, {} if done else online.evaluation("initial_eval_reward", 0)
        for step, figures in online.steps(learner, objective, optimizer, done):
            if step == total or not step % recipe.eval_every:
                figures |= online.evaluation("eval_reward", step)
            log.write(step, figures if lines else first | figures)
            lines.append(log.last)
            if step == total or not step % recipe.save_every:
                loop.save_checkpoint(folder.checkpoint, learner, optimizer, step)
            shown = "reward" if "reward" in figures else "loss"
            note = f"step {step:,} of {total:,}, {shown} {figures[shown]:.3f}"
            progress("Training", (step - done) / (total - done), note)
    return lines


def _samples(online: OnlineLoop) -> list[Sample]:
    tasks = (online.tasks.held_out or online.tasks.train)[:_SAMPLES]
    ids, scorer = online.rollouts.greedy(tasks), online.scorer
    texts = scorer.tokenizer.batch_decode(ids, skip_special_tokens=True)
    rewards = scorer(tasks, ids, online.total, online.total).totals
    return [
        Sample(task.prompt.text, text, reward if scorer.rewards else None)
        for task, text, reward in zip(tasks, texts, rewards, strict=True)
    ]


def _export(
    policy: Policy,
    draft: Draft | None,
    recipe: OnlineRecipe,
    folder: RunFolder,
    lines: list[dict[str, float]],
    samples: list[Sample],
) -> Optimized:
    source = policy.trainee.source
    result = Optimized(folder.path, source.name, template_arguments=recipe.template_arguments)
    with folder.publishing() as staging:
        built = replace(result, folder=staging)
        policy.trainee.export(staging, policy.quantized, built.target.name)
        if draft and recipe.draft:
            guesses = recipe.draft.speculative_tokens
            result = replace(result, speculative_tokens=guesses, method=draft.config.method)
            save_draft(draft, built.draft, result.target, built.source.load_served(), guesses)
        report = OnlineReport(source.name, recipe.kind, lines, samples, result.serve_command)
        write_online_report(report, staging)
    result.check()
    with folder.publishing() as staging:  # The manifest marks a whole result.
        replace(result, folder=staging).write_manifest()
    return result
