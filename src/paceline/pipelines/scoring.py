"""Finding a recipe's reward functions, and calling them as TRL does."""

import asyncio
import copy
import inspect
import math
import pkgutil
import runpy
import textwrap
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from types import SimpleNamespace
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from paceline.pipelines.recipe import Reward
from paceline.pipelines.rewards import SHIPPED
from paceline.pipelines.tasks import Task
from paceline.seqpack import InputError


class Scores(NamedTuple):
    totals: list[float]
    figures: dict[str, float]  # the means of the totals, of each reward, and of what they logged


class _Answer(NamedTuple):
    task: Task
    text: str
    ids: list[int]

    def __str__(self) -> str:
        return f"the answer {textwrap.shorten(self.text, 200)!r} to {self.task.prompt.origin}"


@dataclass(frozen=True)
class Scorer:
    rewards: Sequence[tuple[Reward, Callable[..., Any]]]
    tokenizer: PreTrainedTokenizerBase

    @classmethod
    def of(cls, rewards: Sequence[Reward], tokenizer: PreTrainedTokenizerBase) -> "Scorer":
        return cls([(x, partial(_find(x.function), **x.arguments)) for x in rewards], tokenizer)

    def __call__(
        self, tasks: Sequence[Task], ids: Sequence[list[int]], step: int, steps: int
    ) -> Scores:
        texts = self.tokenizer.batch_decode(list(ids), skip_special_tokens=True)
        answers = [_Answer(*parts) for parts in zip(tasks, texts, ids, strict=True)]
        totals, logged = [0.0] * len(answers), defaultdict[str, list[float]](list)
        extras = {
            "trainer_state": SimpleNamespace(global_step=step, max_steps=steps),
            "log_metric": lambda name, value: logged[f"reward/{name}"].append(float(value)),
            "log_extra": lambda *_, **__: None,
        }
        for reward, function in self.rewards:
            values = _scores(reward.name, partial(function, **extras), answers)
            totals = [a + reward.weight * (b or 0) for a, b in zip(totals, values, strict=True)]
            logged[f"reward/{reward.name}"] += [x for x in values if x is not None]
        logged["reward"] = totals if self.rewards else []
        return Scores(totals, {name: fmean(values) for name, values in logged.items() if values})


def _find(name: str) -> Callable[..., Any]:
    if name in SHIPPED:
        return SHIPPED[name]  # type: ignore[return-value]
    place, _, attribute = name.rpartition(":")
    if not place:
        raise InputError(
            f"There is no reward {name!r}. Use {', '.join(SHIPPED)}, FILE.py:NAME or MODULE:NAME."
        )
    try:
        in_file = place.endswith(".py")
        found = runpy.run_path(place)[attribute] if in_file else pkgutil.resolve_name(name)
    except Exception as error:  # It runs the user's code.
        raise InputError(f"Cannot load the reward {name}: {error!r}") from error
    if not callable(found):
        raise InputError(f"The reward {name} is not a function.")
    return found


def _call(function: Callable[..., Any], answers: Sequence[_Answer], names: set[str]) -> list[Any]:
    columns = {name: [x.task.columns.get(name) for x in answers] for name in names}
    columns["prompts"] = [x.task.shown for x in answers]
    columns["completions"] = [
        x.text if isinstance(x.task.shown, str) else [{"role": "assistant", "content": x.text}]
        for x in answers
    ]
    columns["completion_ids"] = [x.ids for x in answers]
    # Copies, or a function that changed its arguments would change what is trained on.
    result = function(**{name: list(map(copy.deepcopy, x)) for name, x in columns.items()})
    values = asyncio.run(result) if inspect.iscoroutine(result) else result
    return [None if value is None else float(value) for value in values]


def _scores(name: str, function: Callable[..., Any], answers: Sequence[_Answer]) -> list[Any]:
    """None stands for a reward that does not apply to that answer."""
    columns = {column for answer in answers for column in answer.task.columns}

    def fails(answer: _Answer) -> bool:
        try:
            _call(function, [answer], columns)
        except Exception:
            return True
        return False

    try:
        values = _call(function, answers, columns)
    except Exception as error:
        culprit = next(filter(fails, answers), f"a batch that starts with {answers[0]}")
        raise InputError(f"The reward {name} raised {error!r} on {culprit}.") from error
    if len(values) != len(answers):
        raise InputError(f"The reward {name} gave {len(values)} values for {len(answers)} answers.")
    for value, answer in zip(values, answers, strict=True):
        if not math.isfinite(value or 0):
            raise InputError(f"The reward {name} gave {value} for {answer}.")
    return values
