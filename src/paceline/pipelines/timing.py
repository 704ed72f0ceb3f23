"""Timing several ways to generate, turn about, on the same prompts."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from paceline.pipelines.progress import Progress
from paceline.specdecode import Acceptance, Completion, Decoding


class Timed(Protocol):
    def stream(self, prompts: Sequence[list[int]], decoding: Decoding) -> Iterator[Completion]: ...

    def acceptance(self) -> Acceptance: ...


@dataclass
class Timing:
    decoding: Decoding
    seconds: list[float] = field(default_factory=list)  # for each batch
    completions: list[Completion] = field(default_factory=list)
    waits: list[float] = field(default_factory=list)  # for each answer's first token
    gaps: list[float] = field(default_factory=list)  # each answer's mean, between its tokens
    counted: Acceptance = field(default_factory=Acceptance)

    def add(self, engine: Timed, batch: Sequence[list[int]]) -> None:
        before, firsts, began = engine.acceptance(), dict[int, float](), time.perf_counter()
        for completion in engine.stream(batch, self.decoding):
            now = time.perf_counter()
            if completion.token_ids or completion.done:
                first = firsts.setdefault(completion.index, now)
            if completion.done:
                self.completions.append(completion)
                self.waits.append(first - began)
                if later := len(completion.token_ids[1:]):
                    self.gaps.append((now - first) / later)
        self.seconds.append(time.perf_counter() - began)
        self.counted += engine.acceptance() - before

    def tokens_per_second(self, batches: int | None = None) -> float:
        """New tokens over the whole time, prompts included, in the first `batches` or in all."""
        seconds = self.seconds[:batches]
        completions = self.completions[: len(seconds) * self.decoding.batch_size]
        return sum(len(completion.token_ids) for completion in completions) / sum(seconds)

    @property
    def acceptance(self) -> Acceptance:
        """Over all passes. vLLM counts only those that had guesses."""
        accepted = self.counted.accepted_by_position
        later = sum(len(completion.token_ids[1:]) for completion in self.completions)
        positions = self.decoding.speculative_tokens or sum(map(bool, accepted))
        passes = max(self.counted.passes, later - sum(accepted))
        return Acceptance(passes, (accepted + [0] * positions)[:positions])


def race(
    contenders: Sequence[tuple[Timed, Timing]],
    prompts: Sequence[list[int]],
    seconds: float,
    stage: str,
    progress: Progress,
) -> None:
    """Give each contender each batch, so that a drift in the machine's speed reaches all alike.

    Runs at least one batch, and no further one that would end after `seconds`.
    """
    started, size = time.monotonic(), contenders[0][1].decoding.batch_size
    progress(stage, 0)
    for engine, timing in contenders:  # Kernels load on first use.
        for batch in ([prompts[0][:2]] * size, [prompts[0][:256][::-1]]):  # no prefix to cache
            Timing(replace(timing.decoding, max_new_tokens=3)).add(engine, batch)
    longest = 0.0
    for first in range(0, len(prompts), size):
        batch_started = time.monotonic()
        for engine, timing in contenders:
            timing.add(engine, prompts[first : first + size])
        elapsed = time.monotonic() - started
        longest = max(longest, time.monotonic() - batch_started)
        progress(stage, min(max((first + size) / len(prompts), elapsed / seconds), 1))
        if elapsed + longest > seconds:
            break
