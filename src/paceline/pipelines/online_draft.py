"""The draft that an online run starts with."""

import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

import torch

from paceline.draft import Draft, load_draft, save_draft, with_states
from paceline.pipelines.answers import Answers
from paceline.pipelines.candidate import packed_rows
from paceline.pipelines.design import Design
from paceline.pipelines.policy import Policy
from paceline.pipelines.progress import Progress
from paceline.pipelines.recipe import OnlineDraft
from paceline.pipelines.rollouts import Rollouts
from paceline.pipelines.run_folder import FIRST_DRAFT, RunFolder
from paceline.pipelines.student import Student
from paceline.pipelines.tasks import Tasks
from paceline.seqpack import Example, collate
from paceline.train import Schedule, mixed_precision


def first_draft(
    design: Design,
    policy: Policy,
    tasks: Tasks,
    plain: Callable[[], AbstractContextManager[Rollouts]],
    folder: RunFolder,
    engine_folder: Path,
    progress: Progress,
) -> Draft:
    """It is kept in `folder`, since a checkpoint holds only the weights that train."""
    model, stored = policy.model, folder.path / FIRST_DRAFT
    if not stored.exists():
        if design.start:
            draft = load_draft(design.start, model, refresh=True)
        else:
            draft = _taught(design, policy, tasks, plain, progress)
        with folder.publishing() as staging:
            save_draft(draft, staging / FIRST_DRAFT, policy.trainee.source.name, model)
    draft = load_draft(stored, model, refresh=True).to(model.device, torch.float32)
    head, own = model.get_output_embeddings().weight, draft.lm_head.weight
    if head.requires_grad and torch.equal(head, own):  # Engines share it, so it must follow.
        own.data = head.data
    shutil.copytree(stored, engine_folder)
    return draft


def _taught(
    design: Design,
    policy: Policy,
    tasks: Tasks,
    plain: Callable[[], AbstractContextManager[Rollouts]],
    progress: Progress,
) -> Draft:
    """The policy's first answers choose a new draft's vocabulary, and give it a start."""
    settings, model = design.settings, policy.model
    assert isinstance(settings, OnlineDraft)
    progress("Answering, for a first draft")
    order = [item for [item] in tasks.one_pass(settings.seed)]
    chosen = [tasks.train[order[i % len(order)]] for i in range(settings.first_answers)]
    with plain() as rollouts:
        answers = rollouts.sample(chosen, settings.seed)
    texts = [torch.tensor(x.prompt_ids + x.token_ids) for x in answers]
    examples = [
        Example(ids, torch.arange(len(ids)) >= len(x.prompt_ids))
        for ids, x in zip(texts, answers, strict=True)
    ]
    stored = []
    for row in packed_rows(examples, model.device):
        with mixed_precision(model.device):
            batch = with_states(
                model, collate([examples[i] for i in row], model.device), design.taps
            )
        pieces = {name: x.cpu().split(batch.lengths) for name, x in batch.features.items()}
        for place, example in enumerate(examples[i] for i in row):
            features = {name: parts[place] for name, parts in pieces.items()}
            stored.append(Example(example.input_ids, example.loss_mask, features))
    prompts = [task.tokens for task in tasks.train]
    student = Student(model, design, Answers(stored, []), prompts, model.device)
    for step in student.steps(Schedule(settings.first_steps)):
        progress("Training a first draft", step.progress)
    return student.draft
