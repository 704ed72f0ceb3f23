"""Choosing how many tokens to guess, from what guesses have lately gained and cost."""

from collections import defaultdict, deque
from itertools import accumulate
from operator import mul
from statistics import median

import torch

_FREE_ROWS = {"cpu": 8, "cuda": 256}  # A pass's fixed cost, in rows, until it has been timed.
_FIRST_RATE, _MEMORY = 0.6, 25  # A rate follows about that many guesses.
_TIMINGS = 9  # of each length against the next
_PATIENCE = 100  # passes, after which its timing may have been a stall's
_TRYING_SHARE = 0.01  # of the time, that may be lost on other lengths
_WAKING = 0.25  # of a pass, for an idle draft to read what it has missed


class Pacer:
    """Compares only passes that follow each other, since the context and the machine drift."""

    def __init__(self, device: torch.device) -> None:
        self.free_rows = _FREE_ROWS.get(device.type, 0)
        self.rates: list[float] = []  # of each position, where those before it were right
        # By the batch's bit length and the guesses: times with one more guess, over these.
        self.growths: dict[tuple[int, int], deque[float]] = defaultdict(
            lambda: deque(maxlen=_TIMINGS)
        )
        self.last = 0, 0, 0.0  # sequences, guesses, seconds
        self.credit, self.direction, self.since_longer = 0.0, 1, 0

    def choose(self, sequences: int, most: int) -> int:
        """The length with the most tokens a second, or now and then the one beside it."""
        self.rates += [_FIRST_RATE] * (most - len(self.rates))
        tokens = list(accumulate(accumulate(self.rates[:most], mul, initial=1.0)))
        growths = (self._growth(sequences, count) for count in range(most))
        costs = list(accumulate(growths, mul, initial=1.0))
        best = max(range(most + 1), key=lambda count: tokens[count] / costs[count])

        self.credit += _TRYING_SHARE
        other, speed = best + self.direction, tokens[best] / costs[best]
        # A longer one is seldom worth a try if it would gain little with every guess right.
        self.since_longer += 1
        waits = other > best and self.since_longer < _PATIENCE
        if not 0 <= other <= most or (waits and (other + 1) / costs[other] < 1.1 * speed):
            self.direction *= -1
            return best
        loss = (costs[other] - tokens[other] / speed) / costs[best] + (0 if best else _WAKING)
        if self.credit >= min(max(loss, 0.04), 1):
            self.credit, self.direction = 0.0, -self.direction
            self.since_longer *= other < best
            return other
        return best

    def observe(self, guessed: list[int], runs: list[int], seconds: float | None) -> None:
        """How many tokens each sequence guessed in a pass, and how many of them were right.

        `seconds` is None for a pass whose time says nothing of later ones.
        """
        count, (sequences, before, seconds_before) = max(guessed), self.last
        self.rates += [_FIRST_RATE] * (count - len(self.rates))
        for made, run in zip(guessed, runs, strict=True):
            for position in range(min(run + 1, made)):
                self.rates[position] += ((position < run) - self.rates[position]) / _MEMORY
        if seconds and seconds_before and sequences == len(runs) and abs(count - before) == 1:
            growth = (seconds / seconds_before) ** (count - before)
            self.growths[sequences.bit_length(), min(count, before)].append(growth)
        self.last = len(runs), count, seconds or 0.0

    def _growth(self, sequences: int, count: int) -> float:
        expected = 1 + sequences / (self.free_rows + sequences * (count + 1))
        return max(median([expected, *self.growths[sequences.bit_length(), count]]), 1.01)
