"""The text that a target is calibrated, distilled and judged on."""

import gc
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from paceline.pipelines.answering import Answering, answer
from paceline.pipelines.budget import Costs
from paceline.pipelines.progress import Progress
from paceline.pipelines.prompts import Prompts, write_prompts
from paceline.pipelines.source import Source
from paceline.seqpack import Example, InputError
from paceline.specdecode import Decoding, EmbeddedEngine

_LONGEST_ANSWER = 384  # tokens. Many short texts say more about a model than a few long ones.
_JUDGED_ANSWER, _FEWEST_SCORED = 64, 192
_WRITING_SHARE = 0.25  # of the time for new text, where the prompts have to be written too


def first_tokens(examples: Iterable[Example], tokens: float) -> list[Example]:
    """The first examples that hold that many tokens between them."""
    taken = []
    for example in examples:
        taken.append(example)
        if (tokens := tokens - len(example)) <= 0:
            break
    return taken


@dataclass
class Texts:
    """A row's own answer where it has one. Otherwise the original answers, which takes longer."""

    source: Source
    prompts: Prompts | None
    device: torch.device | None  # for the engine, if the model fits on it
    costs: Costs
    progress: Progress

    def __post_init__(self) -> None:
        if self.prompts is None and self.device is None:
            raise InputError(
                f"{self.source.name} is too large to write its own prompts here. Give --data."
            )
        self._engine: EmbeddedEngine | None = None
        self._written: list[Example] = []
        self._held_out = self.prompts.held_out if self.prompts else []

    def held_out(self, tokens: int) -> list[Example]:
        """About that many tokens, with enough of them scored for a mean to be worth taking."""
        given = first_tokens(self._given(self._held_out), tokens)
        if self.device is None or sum(int(x.loss_mask.sum()) for x in given) >= _FEWEST_SCORED:
            return given
        if not self._held_out:
            self._held_out = self._write_prompts(0, fewest=tokens // (2 * _JUDGED_ANSWER), seed=1)
        planned = (_scored(prompt, [0] * _JUDGED_ANSWER) for prompt in self._held_out)
        prompts = self._held_out[: len(first_tokens(planned, tokens))]
        self.progress("Answering for the KL")
        decoding = Decoding(max(_JUDGED_ANSWER, _FEWEST_SCORED // len(prompts)), batch_size=32)
        return [
            _scored(a.prompt_ids, a.token_ids) for a in self._started().generate(prompts, decoding)
        ]

    def training(self, tokens: int, seconds: float) -> list[Example]:
        """About that many tokens, or as many as there are after writing for `seconds`."""
        prompts, seconds = self.prompts.train if self.prompts else [], max(seconds, 1.0)
        found = first_tokens(self._given(prompts), tokens) + self._written
        if self.device and (missing := tokens - sum(map(len, found))) > tokens / 2:
            token = self.costs.batched_token
            if not prompts:
                share = _WRITING_SHARE * min(seconds, 2 * missing * token)
                prompts = self._write_prompts(share, seed=2 + len(self._written))
                prompts = [p for p in prompts if p not in self._held_out] or prompts
                seconds -= share
            job = Answering((), 0, seconds=seconds, seconds_per_token=token, tokens=missing)
            written = answer(self._started(), prompts, job, self.progress)
            self._written += [*written.train, *written.held_out]
            found += [*written.train, *written.held_out]
        return first_tokens(found, tokens)

    def release(self) -> None:
        """Free the engine's copy of the model."""
        self._engine = None
        gc.collect()

    def _given(self, prompts: list[list[int]]) -> Iterable[Example]:
        answers = self.prompts.answers if self.prompts else {}
        tokenizer, context = self.source.tokenizer, self.source.context or 2**31
        end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        for prompt in prompts:
            if text := answers.get(tuple(prompt)):
                ids = [
                    *tokenizer.encode(text[: 20 * _LONGEST_ANSWER], add_special_tokens=False),
                    *end,
                ]
                yield _scored(prompt, ids[: min(_LONGEST_ANSWER, context - len(prompt))])
            elif self.device is None:
                yield _scored(prompt[:1], prompt[1:])

    def _write_prompts(self, seconds: float, seed: int, fewest: int = 0) -> list[list[int]]:
        options = max(seconds, 1e-3), self.costs, self.progress, max(fewest, 8), seed
        written = write_prompts(self._started(), self.source, *options)
        return written.held_out + written.train

    def _started(self) -> EmbeddedEngine:
        assert self.device
        if self._engine is None:  # Large batches gain little from compiling.
            self._engine = self.source.engine(self.source.load(), None, self.device, False)
        return self._engine


def _scored(prompt: list[int], answer: list[int]) -> Example:
    ids = torch.tensor(prompt + answer)
    return Example(ids, torch.arange(len(ids)) >= len(prompt))
