"""What is asked of an engine, and what it gives back."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import zip_longest
from random import Random

import torch
from torch import Tensor

from paceline.seqpack import Example, InputError

_FLOORS = {
    "max_new_tokens": 1,
    "temperature": 0,
    "speculative_tokens": 0,
    "batch_size": 1,
    "top_k": 0,
}


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int = 256
    temperature: float = 0.0  # 0 is greedy
    speculative_tokens: int = 0  # the most guesses in a pass. vLLM's is set when it starts.
    batch_size: int = 1
    seed: int | None = None
    # Keep the target's states: these layers' inputs, and what its head read. None keeps nothing.
    keep_states: tuple[int, ...] | None = None
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    logprobs: bool = False
    adaptive: bool = True  # Guess only as far as pays. Otherwise every pass has all its guesses.
    # Take `logprobs` after the temperature. vLLM does if its `logprobs_mode` is processed.
    tempered_logprobs: bool = False

    def __post_init__(self) -> None:
        for name, floor in _FLOORS.items():
            if not floor <= (value := getattr(self, name)) < float("inf"):
                raise InputError(f"{name} is {value}. It must be at least {floor}, and finite.")
        if not 0 < self.top_p <= 1:
            raise InputError(f"top_p is {self.top_p}. It must be above 0, and at most 1.")

    def seed_of(self, index: int) -> int | None:
        """Each prompt has its own, so that its answer does not depend on the others."""
        return None if self.seed is None else Random(f"{self.seed} {index}").getrandbits(62)


@dataclass
class Completion:
    """One prompt's answer so far. It grows in place."""

    index: int  # the prompt's place among those given
    prompt_ids: list[int]
    token_ids: list[int] = field(default_factory=list)  # with the stop token, if one came
    done: bool = False
    # Right guesses in each pass after the first. vLLM has only `Engine.acceptance`.
    accepted: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)  # before temperature, top-k and top-p
    states: dict[str, Tensor] = field(default_factory=dict)  # `taps` and `final`, if kept

    def as_example(self, dtype: torch.dtype = torch.float32) -> Example:
        """The prompt and answer with any kept states, masked to the answer.

        The last token is left out: it was never run, so it has no states.
        """
        tokens = torch.tensor(self.prompt_ids + self.token_ids[:-1])
        features = {name: x.to("cpu", dtype, copy=True) for name, x in self.states.items()}
        return Example(tokens, torch.arange(len(tokens)) >= len(self.prompt_ids), features)


@dataclass(frozen=True)
class Acceptance:
    """A draft's record, which adds and subtracts. vLLM counts only passes that had guesses."""

    passes: int = 0
    # Passes in which the first, second, ... guess was accepted.
    accepted_by_position: list[int] = field(default_factory=list)

    @classmethod
    def of(cls, completions: Iterable[Completion], speculative_tokens: int) -> "Acceptance":
        runs = Counter(run for completion in completions for run in completion.accepted)
        return cls.of_runs(runs, speculative_tokens)

    @classmethod
    def of_runs(cls, runs: Counter[int], positions: int) -> "Acceptance":
        reaching = [sum(n for run, n in runs.items() if run > i) for i in range(positions)]
        return cls(runs.total(), reaching)

    def __add__(self, other: "Acceptance") -> "Acceptance":
        pairs = zip_longest(self.accepted_by_position, other.accepted_by_position, fillvalue=0)
        return Acceptance(self.passes + other.passes, list(map(sum, pairs)))

    def __sub__(self, other: "Acceptance") -> "Acceptance":
        return self + Acceptance(-other.passes, [-n for n in other.accepted_by_position])

    @property
    def rates(self) -> list[float]:
        return [count / max(self.passes, 1) for count in self.accepted_by_position]

    @property
    def length(self) -> float:
        """Mean tokens for each pass of the target, its own token included."""
        return 1.0 + sum(self.rates)
