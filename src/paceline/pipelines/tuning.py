"""Timing each speculation length, at each batch size, and choosing among them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, groupby, islice, pairwise

from paceline.pipelines.budget import Allotment
from paceline.pipelines.output import Optimized
from paceline.pipelines.progress import Progress
from paceline.pipelines.runner import Runner
from paceline.pipelines.timing import Timing, race
from paceline.report import Speculation
from paceline.specdecode import Decoding, Engine

_KL_PROMPTS = 32
_NOISE = 0.03


@dataclass(frozen=True)
class Trial:
    """What to measure. With `seconds` to keep to, it uses as many of the prompts as fit."""

    prompts: Sequence[list[int]]
    decoding: Decoding
    lengths: Sequence[int]  # speculation lengths to choose from, where 0 is no draft
    runner: Runner
    smaller_batches: Sequence[int] = ()  # to time besides the decoding's own
    seconds: float = math.inf  # for the measurements, loading aside
    deadline: float = math.inf  # on `time.monotonic`'s clock
    kl_prompts: int = _KL_PROMPTS

    @property
    def batch_sizes(self) -> list[int]:
        return [*self.smaller_batches, self.decoding.batch_size]

    def filling(self, size: int) -> list[list[int]]:
        """Whole batches of the prompts, which are repeated if they are too few for one."""
        return list(islice(cycle(self.prompts), max(len(self.prompts) // size, 1) * size))

    def within(self, allotment: Allotment) -> "Trial":
        """The same trial, with answers short enough for a couple of rounds in the time left."""
        seconds, costs, rows = allotment.for_measuring, allotment.costs, sum(self.batch_sizes)
        token = len(self.batch_sizes) * costs.lone_token + 3 * (rows - 1) * costs.batched_token
        new_tokens = int(min(max(seconds / token / 6, 8), self.decoding.max_new_tokens))
        fitting = [p for p in self.prompts if costs.measured_prompt(rows * len(p)) < seconds / 3]
        prompts = fitting or [min(self.prompts, key=len)]
        kl_prompt = 2 * costs.batched_token * (max(map(len, prompts)) + new_tokens)
        return replace(
            self,
            prompts=prompts,
            decoding=replace(self.decoding, max_new_tokens=new_tokens),
            seconds=seconds,
            deadline=allotment.deadline,
            kl_prompts=int(min(max(0.15 * seconds / kl_prompt, 1), _KL_PROMPTS)),
        )


def batches_below(concurrency: int) -> list[int]:
    """
    >>> batches_below(1), batches_below(3), batches_below(64)
    ([], [1], [1, 8])
    """
    return sorted({1, math.isqrt(concurrency)} - {concurrency})


def time_lengths(
    result: Optimized, trial: Trial, seconds: float, progress: Progress
) -> tuple[dict[tuple[int, int], Timing], Engine]:
    """Timings by batch size and length, from the files on disk, and the last engine."""
    lengths, sizes = sorted({0, *trial.lengths}), trial.batch_sizes
    timings = {
        (size, n): Timing(replace(trial.decoding, batch_size=size, speculative_tokens=n))
        for size in sizes
        for n in lengths
    }
    groups = [[n] for n in lengths] if trial.runner.vllm else [lengths]  # vLLM starts with its own.
    for group in groups:
        progress("Starting vLLM" if trial.runner.vllm else "Loading the target and draft")
        with trial.runner.open(result.guessing(group[-1])) as engine:
            for size in sizes:
                prompts, allowed = trial.filling(size), seconds / len(sizes) / len(groups)
                if done := len(timings[size, 0].completions):
                    prompts, allowed = prompts[:done], math.inf
                contenders = [(engine, timings[size, n]) for n in group]
                race(contenders, prompts, allowed, f"Timing the target, batch {size}", progress)
    return timings, engine


def speculation_of(timing: Timing) -> Speculation:
    return Speculation(
        speculative_tokens=timing.decoding.speculative_tokens,
        tokens_per_second=timing.tokens_per_second(),
        acceptance_length=timing.acceptance.length,
        acceptance_by_position=timing.acceptance.rates,
        prompts=len(timing.completions),
        batch_size=timing.decoding.batch_size,
    )


def choose(tried: Sequence[Speculation]) -> Speculation:
    """The longest that is as fast as any within the timing's noise, and beats having no draft."""
    fastest = max(length.tokens_per_second for length in tried)
    plain = max((s.tokens_per_second for s in tried if not s.speculative_tokens), default=0)
    level = [s for s in tried if s.tokens_per_second >= max(fastest * (1 - _NOISE), plain)]
    return max(level, key=lambda length: length.speculative_tokens)


def choices(tried: Sequence[Speculation]) -> list[Speculation]:
    """One for each batch size."""
    return [choose(list(group)) for _, group in groupby(tried, lambda s: s.batch_size)]


def tuned(result: Optimized, tried: Sequence[Speculation]) -> Optimized:
    """A batch between two that were timed gets the length of the nearer, by ratio."""
    best = choices(tried)
    sizes = [choice.batch_size for choice in best]
    edges = [0, *(math.isqrt(a * b) for a, b in pairwise(sizes)), sizes[-1]]
    ranges = [
        [low + 1, high, choice.speculative_tokens]
        for (low, high), choice in zip(pairwise(edges), best, strict=True)
    ]
    length = best[-1].speculative_tokens
    return replace(result, speculative_tokens=length, lengths_by_batch=ranges if best[1:] else ())
