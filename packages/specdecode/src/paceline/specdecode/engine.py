"""What every engine does."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Self

from torch import Tensor

from paceline.seqpack import InputError
from paceline.specdecode.completion import Acceptance, Completion, Decoding

Weights = Iterable[tuple[str, Tensor]]


class Engine(ABC):
    """Generates, counts accepted guesses, and takes new weights. It serves one thread."""

    context_length: int
    vocab_size: int | None = None  # A server tells neither of these.
    stop_tokens: frozenset[int] = frozenset()

    def generate(self, prompts: Sequence[Sequence[int]], decoding: Decoding) -> list[Completion]:
        """Answer each prompt, in the order given."""
        completions = {c.index: c for c in self.stream(prompts, decoding)}
        return [completions[index] for index in range(len(prompts))]

    def stream(self, prompts: Sequence[Sequence[int]], decoding: Decoding) -> Iterator[Completion]:
        """Yield a completion each time that it grows. A waiting prompt starts when one is done."""
        check_prompts(prompts, self.context_length, self.vocab_size)
        return self._stream(prompts, decoding) if prompts else iter(())

    @abstractmethod
    def acceptance(self) -> Acceptance:
        """Since the engine started."""

    def refit(self, weights: Weights) -> None:
        """Take all of the target's weights, named as its checkpoint names them.

        After a failure, the engine has its old weights or else refuses to generate.
        """
        self._refit(weights, draft=False)

    def refit_draft(self, weights: Weights, own: Collection[str] = ()) -> None:
        """Take the draft's weights, as `paceline.draft.draft_weights` yields them.

        An embedding, and a head over the whole vocabulary, are the target's and are left alone.
        For a draft that started with others, name them in `own`: "embed_tokens" or "lm_head".
        """
        self._refit(_unshared(weights, own), draft=True)

    def close(self) -> None:  # noqa: B027
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _limit(self, prompt: Sequence[int], decoding: Decoding) -> int:
        return min(decoding.max_new_tokens, self.context_length - len(prompt))

    @abstractmethod
    def _stream(
        self, prompts: Sequence[Sequence[int]], decoding: Decoding
    ) -> Iterator[Completion]: ...

    @abstractmethod
    def _refit(self, weights: Weights, draft: bool) -> None: ...


def check_prompts(prompts: Sequence[Sequence[int]], context: int, vocabulary: int | None) -> None:
    for number, prompt in enumerate(prompts, 1):
        if not 0 < len(prompt) < context:
            raise InputError(
                f"Prompt {number} has {len(prompt)} tokens. "
                f"This model takes from 1 to {context - 1}."
            )
        if min(prompt) < 0 or (vocabulary and max(prompt) >= vocabulary):
            raise InputError(f"Prompt {number} has a token outside the model's vocabulary.")


def _unshared(weights: Weights, own: Collection[str]) -> Weights:
    """Loading a shared part would write through it into the target."""
    head, reduced = [], False
    for name, tensor in weights:
        part = name.partition(".")[0]
        reduced |= name == "d2t"
        if part in own or part not in ("embed_tokens", "lm_head"):
            yield name, tensor
        elif part == "lm_head":  # Only the end of the stream shows that there is no d2t.
            head.append((name, tensor.detach().clone()))
    yield from head if reduced else ()
