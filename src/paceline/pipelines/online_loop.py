"""The steps of an online run: sample, score, train, refit."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import fmean

import torch

from paceline import train as loop
from paceline.pipelines.experience import DistillExperience, GrpoExperience
from paceline.pipelines.feeding import seeded_steps
from paceline.pipelines.recipe import OnlineRecipe
from paceline.pipelines.rollouts import Rollouts
from paceline.pipelines.scoring import Scorer
from paceline.pipelines.tasks import Task, Tasks
from paceline.seqpack import PackedBatch
from paceline.train.learner import Learner, LearnerObjective


@dataclass
class OnlineLoop:
    recipe: OnlineRecipe
    tasks: Tasks
    scorer: Scorer
    rollouts: Rollouts
    experience: GrpoExperience | DistillExperience
    total: int
    figures: dict[str, float] = field(default_factory=dict)  # of the step under way

    def steps(
        self,
        learner: Learner,
        objective: LearnerObjective,
        optimizer: torch.optim.Optimizer,
        done: int,
    ) -> Iterator[tuple[int, dict[str, float]]]:
        """Yield each step's number and figures, once the engine has its weights."""
        recipe, each = self.recipe, self.recipe.updates
        warmup = self.total // 20 if recipe.warmup_steps is None else recipe.warmup_steps
        schedule = loop.Schedule(self.total * each, warmup_steps=max(warmup * each, 1))
        batches = (batch for step in self._experiences(done) for batch in [step] * each)
        updates = loop.train(
            learner, objective, batches, [optimizer], schedule, recipe.max_grad_norm, done * each
        )
        for own in zip(*[updates] * each, strict=False) if done < self.total else ():
            logged = [update.figures | update.metrics for update in own]
            before = sum(x for name, x in self.figures.items() if name.startswith("seconds/"))
            self.figures |= {name: fmean(x[name] for x in logged) for name in logged[0]}
            self.figures["seconds/train"] = sum(update.seconds for update in own) - before
            learner.zero_grad()
            with self._timing("refit"):
                self.rollouts.refit()
            yield own[-1].step // each, self.figures

    def evaluation(self, name: str, step: int) -> dict[str, float]:
        """The mean reward of the engine's greedy answers to the held-out prompts."""
        if not ((tasks := self.tasks.held_out) and self.scorer.rewards):
            return {}
        return {name: fmean(self.scorer(tasks, self.rollouts.greedy(tasks), step, self.total)[0])}

    def _experiences(self, done: int) -> Iterator[list[PackedBatch]]:
        recipe, settings = self.recipe, self.recipe.rollout
        drawn = seeded_steps(self.tasks.one_pass, recipe.seed, settings.prompts, done)
        for step, items in enumerate(drawn, done):
            tasks = [self.tasks.train[i] for [i] in items for _ in range(settings.group_size)]
            yield self._experience(tasks, step)

    def _experience(self, tasks: Sequence[Task], step: int) -> list[PackedBatch]:
        self.figures, engine = {}, self.rollouts.engine
        before = engine.acceptance()
        with self._timing("rollout"):
            answers = self.rollouts.sample(tasks, self.recipe.seed << 32 | step)
            accepted = engine.acceptance() - before
            self.rollouts.rest()
        ids, limit = [answer.token_ids for answer in answers], self.recipe.rollout.max_new_tokens
        with self._timing("reward"):
            scores = self.scorer(tasks, ids, step, self.total)
        cut = [len(x) == limit and x[-1] not in self.rollouts.ends for x in ids]
        with self._timing("reference"):
            batches = self.experience.batches(answers, scores.totals, cut)
        tokens = sum(map(len, ids))
        self.figures |= scores.figures | {
            "acceptance_length": accepted.length,
            "answer_tokens": tokens / len(ids),
            "cut_answers": fmean(cut),
            "rollout_tokens_per_second": tokens / self.figures["seconds/rollout"],
        }
        return batches

    @contextmanager
    def _timing(self, phase: str) -> Iterator[None]:
        started = time.monotonic()
        yield
        torch.get_device_module(self.rollouts.policy.model.device).synchronize()
        self.figures[f"seconds/{phase}"] = time.monotonic() - started
