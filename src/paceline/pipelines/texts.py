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
_JUDGED_ANSWER = 64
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
        self._held_out = (self.prompts or self._write_prompts(0)).held_out

    def held_out(self, tokens: int) -> list[Example]:
        if given := first_tokens(self._given(self._held_out), tokens):
            return given
        assert self.prompts
        prompts, room = self._held_out, tokens - _JUDGED_ANSWER
        count = max(tokens // (len(prompts[0]) + _JUDGED_ANSWER), 1)
        self.progress("Answering for the KL")
        decoding = Decoding(max(_JUDGED_ANSWER, min(room // len(prompts), 256)), batch_size=32)
        answers = self._started().generate(prompts[:count], decoding)
        return [_scored(a.prompt_ids, a.token_ids) for a in answers]

    def training(self, tokens: int, seconds: float) -> list[Example]:
        """About that many tokens, or as many as there are after writing for `seconds`."""
        assert self.prompts
        found = first_tokens(self._given(self.prompts.train), tokens) + self._written
        if self.device and (missing := tokens - sum(map(len, found))) > tokens / 2:
            seconds = min(seconds, 1.5 * missing * self.costs.batched_token)
            prompts = self.prompts.train
            if self.prompts.written and seconds > 200 * len(prompts) * self.costs.batched_token:
                prompts = self._write_prompts(seconds * _WRITING_SHARE).train
                prompts = [prompt for prompt in prompts if prompt not in self._held_out]
                seconds *= 1 - _WRITING_SHARE
            job = Answering((), 0, seconds=seconds, seconds_per_token=self.costs.batched_token)
            written = answer(self._started(), prompts, job, self.progress)
            self._written += [*written.train, *written.held_out]
            found += [*written.train, *written.held_out]
        return first_tokens(found, tokens)

    def release(self) -> None:
        """Free the engine's copy of the model."""
        self._engine = None
        gc.collect()

    def _given(self, prompts: list[list[int]]) -> Iterable[Example]:
        assert self.prompts
        tokenizer, context = self.source.tokenizer, self.source.context or 2**31
        end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        for prompt in prompts:
            if text := self.prompts.answers.get(tuple(prompt)):
                ids = [
                    *tokenizer.encode(text[: 20 * _LONGEST_ANSWER], add_special_tokens=False),
                    *end,
                ]
                yield _scored(prompt, ids[: min(_LONGEST_ANSWER, context - len(prompt))])
            elif self.device is None:
                yield _scored(prompt[:1], prompt[1:])

    def _write_prompts(self, seconds: float) -> Prompts:
        engine, seconds = self._started(), max(seconds, 1e-3)
        self.prompts = write_prompts(engine, self.source, seconds, self.costs, self.progress)
        return self.prompts

    def _started(self) -> EmbeddedEngine:
        assert self.device
        if self._engine is None:  # Large batches gain little from compiling.
            self._engine = self.source.engine(self.source.load(), None, self.device, False)
        return self._engine


def _scored(prompt: list[int], answer: list[int]) -> Example:
    ids = torch.tensor(prompt + answer)
    return Example(ids, torch.arange(len(ids)) >= len(prompt))
