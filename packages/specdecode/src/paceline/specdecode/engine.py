"""The embedded engine."""

from collections.abc import Collection, Iterator, Sequence
from math import prod

import torch
from transformers import PreTrainedModel

from paceline.draft import Draft
from paceline.seqpack import InputError
from paceline.specdecode.cache import cache_shapes
from paceline.specdecode.completion import Completion, Decoding
from paceline.specdecode.decoding import Batch
from paceline.specdecode.kernels.threads import match_torch_threads
from paceline.specdecode.proposer import proposer_for
from paceline.specdecode.target import Target


def compute_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 on a GPU. A CPU gets float32, since most of them emulate bfloat16."""
    return torch.float32 if device.type == "cpu" else torch.bfloat16


class EmbeddedEngine:
    """Generates in this process, from a float model or one that `load_quantized` returned.

    `model` and `draft` are left unchanged. `stop_tokens` defaults to the model's generation
    config. With `compiled=False` it starts at once, needs no C++ compiler, and runs more slowly.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        draft: Draft | None = None,
        *,
        device: torch.device | str = "cpu",
        stop_tokens: Collection[int] | None = None,
        compiled: bool = True,
    ) -> None:
        device = torch.device(device)
        if stop_tokens is None:
            ends = model.generation_config.eos_token_id
            stop_tokens = [ends] if isinstance(ends, int) else ends or []
        self.stop_tokens = frozenset(stop_tokens)
        self.context_length: int = model.config.get_text_config().max_position_embeddings
        if draft is not None:
            draft.config.check_fits(model.config)
        self.target = Target(model, device, compute_dtype(device), compiled)
        self.proposer = proposer_for(draft, self.target, compiled) if draft else None
        if device.type == "cpu":
            match_torch_threads()

    def cache_bytes(self, length: int) -> int:
        """The cache that one sequence of `length` tokens needs."""
        shapes = cache_shapes(self.target.config, 1, length)
        return sum(map(prod, shapes)) * self.target.dtype.itemsize

    def generate(self, prompts: Sequence[Sequence[int]], decoding: Decoding) -> list[Completion]:
        """Answer each prompt, in the order given."""
        completions = {
            completion.index: completion for completion in self.stream(prompts, decoding)
        }
        return [completions[index] for index in range(len(prompts))]

    def stream(self, prompts: Sequence[Sequence[int]], decoding: Decoding) -> Iterator[Completion]:
        """Yield a completion each time that it grows. A waiting prompt starts when one is done."""
        self._check(prompts, decoding)
        if not prompts:
            return
        batch = Batch(
            self.target,
            self.proposer if decoding.speculative_tokens else None,
            decoding,
            self.stop_tokens,
            slots=min(decoding.batch_size, len(prompts)),
            length=min(max(map(len, prompts)) + decoding.max_new_tokens, self.context_length),
        )
        for index, prompt in enumerate(prompts):
            while not batch.free:
                yield from batch.step()
            completion = Completion(index, list(prompt))
            batch.admit(completion, min(decoding.max_new_tokens, self.context_length - len(prompt)))
            yield completion
        while batch.running:
            yield from batch.step()

    def _check(self, prompts: Sequence[Sequence[int]], decoding: Decoding) -> None:
        for number, prompt in enumerate(prompts, 1):
            if not 0 < len(prompt) < self.context_length:
                raise InputError(
                    f"Prompt {number} has {len(prompt)} tokens. "
                    f"This model takes from 1 to {self.context_length - 1}."
                )
            if min(prompt) < 0 or max(prompt) >= self.target.config.vocab_size:
                raise InputError(f"Prompt {number} has a token outside the model's vocabulary.")
        if decoding.speculative_tokens:
            if self.proposer is None:
                raise InputError("speculative_tokens needs an engine with a draft.")
            if decoding.keep_states not in (None, (), taps := self.proposer.config.taps):
                raise InputError(f"With a draft, keep_states can name only its own layers, {taps}.")
