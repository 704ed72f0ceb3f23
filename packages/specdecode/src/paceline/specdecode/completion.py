"""What is asked of an engine, and what it gives back."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from paceline.seqpack import Example, InputError


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int = 256
    temperature: float = 0.0  # 0 is greedy
    speculative_tokens: int = 0  # guesses checked in each pass of the target
    batch_size: int = 1
    seed: int | None = None
    # Keep the target's states: these layers' inputs, and what its head read. None keeps nothing.
    keep_states: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        floors = {"max_new_tokens": 1, "temperature": 0, "speculative_tokens": 0, "batch_size": 1}
        for name, floor in floors.items():
            if not (value := getattr(self, name)) >= floor:
                raise InputError(f"{name} is {value}. It must be at least {floor}.")


@dataclass
class Completion:
    """One prompt's answer so far. It grows in place."""

    index: int  # the prompt's place among those given
    prompt_ids: list[int]
    token_ids: list[int] = field(default_factory=list)  # with the stop token, if one came
    done: bool = False
    accepted: list[int] = field(default_factory=list)  # right guesses, in each pass after the first
    taps: list[Tensor] = field(default_factory=list)  # kept states, in pieces
    final: list[Tensor] = field(default_factory=list)

    def as_example(self, dtype: torch.dtype = torch.float32) -> Example:
        """The prompt and answer with their kept states, masked to the answer.

        The last token is left out: it was never run, so it has no states.
        """
        tokens = torch.tensor(self.prompt_ids + self.token_ids[:-1])
        features = {
            "taps": torch.cat(self.taps).to(dtype),
            "final": torch.cat(self.final).to(dtype),
        }
        return Example(tokens, torch.arange(len(tokens)) >= len(self.prompt_ids), features)


@dataclass(frozen=True)
class Acceptance:
    """A draft's record, counted as vLLM counts it."""

    passes: int
    accepted_by_position: list[int]  # passes in which the first, second, ... guess was accepted

    @classmethod
    def of(cls, completions: Iterable[Completion], speculative_tokens: int) -> "Acceptance":
        runs = [run for completion in completions for run in completion.accepted]
        return cls(len(runs), [sum(run > i for run in runs) for i in range(speculative_tokens)])

    @property
    def rates(self) -> list[float]:
        return [count / max(self.passes, 1) for count in self.accepted_by_position]

    @property
    def length(self) -> float:
        """Mean tokens for each pass of the target, its own token included."""
        return 1.0 + sum(self.rates)
