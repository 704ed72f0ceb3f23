"""The draft under training: how it starts, what it is fed, and how it does on held-out answers."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from paceline import draft as drafts
from paceline.pipelines.answers import Answers
from paceline.pipelines.design import Design
from paceline.pipelines.feeding import seeded_steps
from paceline.pipelines.machine import on_device
from paceline.pipelines.recipe import DraftSettings
from paceline.seqpack import Example, PackedBatch, collate, plan
from paceline.train import Schedule, Step, mixed_precision, train


class _Defaults(NamedTuple):
    vocabulary: int
    row_tokens: int
    mlp_share: float  # of the target's
    eagle3_steps: int
    block_layers: int
    block_guesses: int


# A CPU trains on so few tokens that a smaller, quicker draft ends up the better one.
_DEFAULTS = {"cpu": _Defaults(4096, 512, 0.5, 2, 1, 4), "cuda": _Defaults(32_768, 4096, 1, 3, 3, 7)}
_LONG_CPU_RUN = 250_000  # answer tokens
_PARAMETERS_A_TOKEN = 100  # With fewer answer tokens than this allows, a new draft is weak.
_REFRESH_SHARE = 0.2  # of a new draft's learning rate, and of the data that it needs
_log = logging.getLogger(__name__)


def objective_of(draft: drafts.Draft, target: PreTrainedModel, settings: DraftSettings) -> Any:
    eagle3 = {"steps": settings.guesses or _DEFAULTS[draft.fc.weight.device.type].eagle3_steps}
    steps = eagle3 if draft.config.method == "eagle3" else {}
    return drafts.objective_for(draft, target, loss=settings.loss, **steps)


def rate_of(draft: drafts.Draft, refreshing: bool) -> float:
    return min(0.6 / draft.config.layer.hidden_size, 2e-3) * (_REFRESH_SHARE if refreshing else 1)


class Student:
    def __init__(
        self,
        target: PreTrainedModel,
        design: Design,
        answers: Answers,
        prompts: Sequence[list[int]],
        device: torch.device,
        prime: bool = True,
    ) -> None:
        """`prompts`, answered or not, help to choose the vocabulary, since answers quote them."""
        self.design, self.answers, self.device = design, answers, device
        self.settings = settings = design.settings
        self.defaults = _DEFAULTS[device.type]
        if device.type == "cpu" and answers.tokens > _LONG_CPU_RUN:
            self.defaults = self.defaults._replace(vocabulary=8192, row_tokens=1024)
        self.capacity = settings.capacity or self.defaults.row_tokens
        torch.manual_seed(settings.seed)
        self.draft = self._start(target, prompts).to(device, torch.float32)
        self.guesses: int = getattr(self.draft.config, "guesses", settings.guesses or 3)
        self.objective = objective_of(self.draft, target, settings)
        self.target = None if answers.all_stored else on_device(target, device)
        if prime and not design.start:
            rows = answers.rows(self.capacity, settings.seed)
            drafts.prime(self.draft, self.objective.embedding, map(self._training_row, rows))

        self.share = _REFRESH_SHARE if design.start else 1.0
        rate = rate_of(self.draft, refreshing=bool(design.start))
        self.trained = [p for p in self.draft.parameters() if p.requires_grad]
        self.optimizer = torch.optim.AdamW(
            self.trained, settings.learning_rate or rate, (0.9, 0.95), weight_decay=0.0, fused=True
        )

    def _start(self, target: PreTrainedModel, prompts: Sequence[list[int]]) -> drafts.Draft:
        settings, method, defaults = self.settings, self.design.method, self.defaults
        if self.design.start:
            return drafts.load_draft(self.design.start, target, refresh=True)
        config = target.config.get_text_config()
        texts = chain((x.input_ids for x in self.answers.train), map(torch.tensor, prompts))
        size = settings.draft_vocab_size or defaults.vocabulary
        return drafts.new_draft(
            method,
            target,
            drafts.frequent_tokens(texts, size, config.vocab_size),
            layers=settings.layers or (1 if method == "eagle3" else defaults.block_layers),
            guesses=settings.guesses or defaults.block_guesses,
            intermediate_size=int(config.intermediate_size * defaults.mlp_share),
        )

    @property
    def rows_per_pass(self) -> int:
        return sum(1 for _ in self.answers.rows(self.capacity, 0))

    def steps(self, schedule: Schedule, done: int = 0) -> Iterator[Step]:
        settings = self.settings
        rows = seeded_steps(
            lambda seed: self.answers.rows(self.capacity, seed),
            settings.seed,
            settings.rows_per_step,
            done,
        )
        steps = (list(map(self._training_row, step)) for step in rows)
        optimizers = [self.optimizer]
        return train(
            self.draft, self.objective, steps, optimizers, schedule, settings.max_grad_norm, done
        )

    def acceptance_length(self) -> float:
        """On the held-out answers."""
        examples = list(self.answers.held_out)
        lengths = [len(example) for example in examples] or [1]
        rows = plan(lengths, max(self.capacity, *lengths)).bins() if examples else []
        batches = (self._batch(examples[item] for item in row) for row in rows)
        with mixed_precision(self.device):
            return drafts.acceptance_length(self.draft, self.objective, batches, self.guesses)

    def shortage(self, more_time: str) -> str | None:
        """Say so if there is too little data. `more_time` is the remedy where prompts were left."""
        weights = sum(p.numel() for name, p in self.draft.named_parameters() if "layers" in name)
        wanted = int(round(weights / _PARAMETERS_A_TOKEN * self.share, -3))
        if self.answers.tokens >= wanted:
            return None
        remedy = "Give it more prompts" if self.answers.prompts_ran_out else more_time
        notice = (
            f"The draft has too little data: {self.answers.tokens:,} answer tokens, where one of "
            f"its size needs {wanted:,} or more. {remedy}."
        )
        _log.warning(notice)
        return notice

    def _training_row(self, row: list[int]) -> PackedBatch:
        return self._batch(self.answers.train[item] for item in row)

    def _batch(self, members: Iterable[Example]) -> PackedBatch:
        examples = list(members)
        if all(example.features for example in examples):
            return collate(examples, self.device)
        assert self.target is not None
        batch = collate([Example(x.input_ids, x.loss_mask) for x in examples], self.device)
        return drafts.with_states(self.target, batch, self.design.taps)
