"""The pacer on a simulated clock."""

from itertools import takewhile
from random import Random

import pytest
import torch

from paceline.specdecode.pacing import Pacer

MOST = 5


def speed(choose, observe, rate, guess_cost, sequences, passes=1500):
    """Tokens for each unit of time, where a plain pass takes about one."""
    random, tokens, time = Random(0), 0, 0.0
    for _ in range(passes):
        count = choose()
        draws = ([random.random() < rate for _ in range(count)] for _ in range(sequences))
        runs = [sum(takewhile(bool, row)) for row in draws]
        seconds = (1 + guess_cost * count) * random.lognormvariate(0, 0.1)
        observe([count] * sequences, runs, seconds)
        tokens, time = tokens + sum(runs) + sequences, time + seconds
    return tokens / time


def paced(pacer, rate, guess_cost, sequences):
    return speed(lambda: pacer.choose(sequences, MOST), pacer.observe, rate, guess_cost, sequences)


def best_fixed(*case):
    return max(speed(lambda n=n: n, lambda *_: None, *case) for n in range(MOST + 1))


@pytest.mark.parametrize("rate", [0.0, 0.15, 0.5, 0.9])
@pytest.mark.parametrize(("guess_cost", "sequences"), [(0.05, 1), (0.25, 1), (0.9, 16)])
def test_the_pace_is_near_the_best_fixed_lengths(rate, guess_cost, sequences):
    case = rate, guess_cost, sequences
    assert paced(Pacer(torch.device("cpu")), *case) > 0.94 * best_fixed(*case)


def test_guessing_starts_again_when_the_text_suits_the_draft_again():
    pacer = Pacer(torch.device("cpu"))
    paced(pacer, 0.0, 0.25, 1)
    assert pacer.choose(1, MOST) <= 1
    assert paced(pacer, 0.9, 0.25, 1) > 0.85 * best_fixed(0.9, 0.25, 1)


def test_one_stalled_pass_does_not_end_the_guessing():
    pacer = Pacer(torch.device("cpu"))
    for count, seconds in ((0, 1.0), (1, 9.0), (0, 1.0)):
        pacer.observe([count], [0], seconds)
    assert paced(pacer, 0.7, 0.1, 1) > 0.8 * best_fixed(0.7, 0.1, 1)
