"""Turning a step's answers into the batches that the policy trains on."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from paceline.pipelines.machine import on_device
from paceline.pipelines.policy import Policy
from paceline.pipelines.recipe import GrpoRecipe, OnlineDistillRecipe, OnlineRecipe
from paceline.pipelines.source import Source
from paceline.quant import TEACHER
from paceline.seqpack import Example, Head, InputError, PackedBatch, collate, final_states
from paceline.specdecode import Completion
from paceline.train import mixed_precision
from paceline.train import policy_losses as losses
from paceline.train.learner import PolicyLoss


def teacher_source(recipe: OnlineRecipe, source: Source) -> Source | None:
    if not (isinstance(recipe, OnlineDistillRecipe) and recipe.teacher):
        return None
    teacher = Source.open(recipe.teacher)
    sizes = {side.config.get_text_config().vocab_size for side in (teacher, source)}
    if len(sizes) > 1 or teacher.tokenizer.get_vocab() != source.tokenizer.get_vocab():
        raise InputError(f"{teacher.name} has another vocabulary than {source.name}.")
    return teacher


@dataclass(frozen=True)
class GrpoExperience:
    recipe: GrpoRecipe
    policy: Policy

    @property
    def loss(self) -> PolicyLoss:
        given = self.recipe.loss
        clip = given.clip, given.clip_high or given.clip
        return losses.Grpo(self.recipe.rollout.temperature, clip, given.kl, given.importance_cap)

    def batches(
        self, answers: Sequence[Completion], rewards: Sequence[float], cut: Sequence[bool]
    ) -> list[PackedBatch]:
        """Answers that would add nothing to the gradient are not run."""
        recipe, given = self.recipe, self.recipe.loss
        groups = torch.tensor(rewards, dtype=torch.float64).view(-1, recipe.rollout.group_size)
        counted = ~torch.tensor(cut) | given.train_on_cut
        advantages = losses.group_advantages(groups).flatten() * counted
        kept = counted if given.kl else advantages != 0
        if recipe.draft and recipe.draft.train:  # It needs the prompts that are solved, too.
            kept[:: groups.shape[1]] |= counted[:: groups.shape[1]]
        tokens = torch.tensor([len(answer.token_ids) for answer in answers])
        # The loop divides by the tokens that are run, and the mean is over all that count.
        advantages *= tokens[kept].sum() / tokens[counted].sum().clamp(min=1)
        examples = [
            _example(answers[i], {losses.ADVANTAGE: advantages[i]})
            for i in kept.nonzero()[:, 0].tolist() or [0]  # A step needs something to run.
        ]
        batches = _rows(examples, recipe.capacity, self.policy.model.device)
        if given.updates > 1:
            batches = _with(losses.OLD, self._log_probs, batches, nullcontext())
        if given.kl:
            reference = self.policy.worker.use_reference_model() if kept.any() else nullcontext()
            batches = _with(losses.REFERENCE, self._log_probs, batches, reference)
        return batches

    def _log_probs(self, batch: PackedBatch) -> Tensor:
        model, temperature = self.policy.model, self.recipe.rollout.temperature
        states = final_states(model, batch)[batch.scored - 1]
        scored = losses.sampling_log_probs(states, Head.of(model), batch, temperature)
        return scored.new_zeros(len(batch.input_ids)).index_copy_(0, batch.scored, scored)


class DistillExperience:
    """With no `teacher`, it is the policy as it started, unquantized."""

    def __init__(self, recipe: OnlineRecipe, policy: Policy, teacher: Source | None) -> None:
        self.recipe, self.policy = recipe, policy
        self.teacher: Any = teacher and on_device(teacher.load(), policy.model.device)
        head = Head.of(self.teacher or policy.model)
        if head.weight.requires_grad:
            bias = None if head.bias is None else head.bias.detach().clone()
            head = replace(head, weight=head.weight.detach().clone(), bias=bias)
        self.loss: PolicyLoss = losses.ReverseKl(head, recipe.rollout.temperature)

    def batches(
        self, answers: Sequence[Completion], rewards: Sequence[float], cut: Sequence[bool]
    ) -> list[PackedBatch]:
        model = self.teacher or self.policy.model
        batches = _rows([_example(x, {}) for x in answers], self.recipe.capacity, model.device)
        context = nullcontext() if self.teacher else self.policy.worker.use_reference_model()
        return _with(TEACHER, lambda batch: final_states(model, batch), batches, context)


def _example(answer: Completion, constants: dict[str, Tensor]) -> Example:
    ids, start = torch.tensor(answer.prompt_ids + answer.token_ids), len(answer.prompt_ids)
    features = {name: value.expand(len(ids)) for name, value in constants.items()}
    features[losses.ROLLOUT] = F.pad(torch.tensor(answer.logprobs), (start, 0))
    return Example(ids, torch.arange(len(ids)) >= start, features)


def _rows(examples: Sequence[Example], capacity: int, device: torch.device) -> list[PackedBatch]:
    """In their order, so that a group's answers share a row, where their prompt runs once."""
    rows: list[list[Example]] = []
    room = 0
    for example in examples:
        if len(example) > room:
            rows.append([])
            room = capacity
        rows[-1].append(example)
        room -= len(example)
    return [collate(row, device) for row in rows]


@torch.no_grad()
def _with(
    name: str,
    feature: Callable[[PackedBatch], Tensor],
    batches: list[PackedBatch],
    context: AbstractContextManager[None],
) -> list[PackedBatch]:
    with context, mixed_precision(batches[0].input_ids.device):
        return [replace(x, features={**x.features, name: feature(x)}) for x in batches]
