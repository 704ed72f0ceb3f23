"""The decoding loop: propose, verify, commit."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import takewhile
from operator import eq

import torch
from torch import Tensor

from paceline.specdecode.cache import PREFILL_TOKENS, Slots, Span
from paceline.specdecode.completion import Completion, Decoding
from paceline.specdecode.graphs import Graphs
from paceline.specdecode.lookup import Lookup
from paceline.specdecode.pacing import Pacer
from paceline.specdecode.proposer import Drafter
from paceline.specdecode.sampling import Draws, sample
from paceline.specdecode.target import Target


def agreement(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens the two have in common at their start."""
    return sum(takewhile(bool, map(eq, first, second)))


@dataclass
class _Running:
    completion: Completion
    tokens: list[int]  # the prompt and answer. Only the newest is not yet in the cache.
    limit: int  # new tokens allowed
    draws: Draws


class Batch:
    """The sequences being decoded, each in a slot of the cache that is reused once it is done."""

    def __init__(
        self,
        target: Target,
        proposer: Drafter | Lookup | None,
        pacer: Pacer,
        decoding: Decoding,
        stop_tokens: Collection[int],
        slots: int,
        length: int,
    ) -> None:
        self.target, self.proposer, self.pacer, self.decoding = target, proposer, pacer, decoding
        self.stop_tokens, self.device = stop_tokens, target.device
        self.graphs = Graphs(self.device if target.capturable else None)
        self.free = list(range(slots))
        self.running: dict[int, _Running] = {}
        self.prompts: dict[int, list[int]] = {}  # that are still in the cache, the newest last
        self.taps = (proposer and proposer.taps) or decoding.keep_states or ()
        width, keeping = target.config.hidden_size, decoding.keep_states is not None
        states = {"taps": (len(self.taps), width)} if self.taps or keeping else {}
        self.slots = Slots(
            [target.config, proposer.config.layer if isinstance(proposer, Drafter) else None],
            states | ({"final": (width,)} if keeping else {}),
            slots,
            length + decoding.speculative_tokens + 1,  # Guesses run ahead.
            torch.empty(0, device=self.device, dtype=target.dtype),
        )

    @torch.inference_mode()
    def admit(self, completion: Completion, limit: int) -> None:
        """Run a prompt, which gives its first token."""
        slot, prompt = self.free.pop(), completion.prompt_ids
        draws = Draws(self.decoding.seed_of(completion.index))
        self.running[slot] = _Running(completion, list(prompt), limit, draws)
        for start in range(self._reuse(slot, prompt), len(prompt), PREFILL_TOKENS):
            final = self._run(*self._inputs([prompt[start:][:PREFILL_TOKENS]], [(slot, start)]))
        [chosen], [logprobs] = self._choose(final[:, -1:], [slot])
        self._commit(slot, chosen, logprobs)

    @torch.inference_mode()
    def step(self) -> list[Completion]:
        """Give every running sequence its accepted guesses, and one token of the target's own.

        A guess stands only if it is the very token that the target chose. So greedy output is
        unchanged, and sampled output has the target's distribution.
        """
        grown = [running.completion for running in self.running.values()]
        sequences = {slot: running.tokens for slot, running in self.running.items()}
        count = most = self.decoding.speculative_tokens
        if most and self.decoding.adaptive:
            count = self.pacer.choose(len(sequences), most)
        if count and isinstance(self.proposer, Drafter):  # It is no part of a pass's cost.
            self.proposer.catch_up(self.slots, sequences, most + 1)
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)
        started, misses = time.perf_counter(), self.graphs.misses
        guesses: list[list[int]] = [[] for _ in sequences]
        if count and self.proposer:
            guesses = self.proposer.propose(self.slots, sequences, count, self.graphs)

        count = max(map(len, guesses))
        rows = [
            [tokens[-1], *own, *[0] * (count - len(own))]
            for tokens, own in zip(sequences.values(), guesses, strict=True)
        ]
        places = [(slot, len(tokens) - 1) for slot, tokens in sequences.items()]
        final = self.graphs(self._run, *self._inputs(rows, places))
        chosen, logprobs = self._choose(final, list(sequences))

        runs = self._verify(guesses, chosen)
        for row, (slot, run) in enumerate(zip(sequences, runs, strict=True)):
            grown[row].accepted.append(run)
            self._commit(slot, chosen[row][: run + 1], logprobs[row])
        if most:
            seconds = time.perf_counter() - started if self.graphs.misses == misses else None
            self.pacer.observe(list(map(len, guesses)), runs, seconds)
        return grown

    def _verify(self, guesses: list[list[int]], chosen: list[list[int]]) -> list[int]:
        return list(map(agreement, guesses, chosen))

    def _reuse(self, slot: int, prompt: list[int]) -> int:
        """Take the start that `prompt` shares with its slot's last one, or with the newest."""
        sources = [slot, next(reversed(self.prompts), slot)]
        shared = [agreement(self.prompts.get(source, ()), prompt) for source in sources]
        count = max(max(shared) - 1, 0)  # A draft's row depends on the token after it.
        self.slots.share(sources[shared.index(max(shared))], slot, count)
        self.prompts.pop(slot, None)
        self.prompts[slot] = prompt
        return count

    def _inputs(
        self, rows: list[list[int]], places: list[tuple[int, int]]
    ) -> tuple[Tensor, Tensor]:
        return torch.tensor(rows, device=self.device), self.slots.span(places, len(rows[0])).places

    def _run(self, tokens: Tensor, places: Tensor) -> Tensor:
        span = Span(places, tokens.shape[1])
        result = self.target(tokens, span, self.slots.target, self.taps)
        for name, states in self.slots.states.items():
            states[span.index] = getattr(result, name)
        return result.final

    def _choose(self, final: Tensor, slots: list[int]) -> tuple[list[list[int]], list[list[float]]]:
        """The target's own token after each row, and its log-probability if that is wanted."""
        decoding, logits = self.decoding, self.target.logits(final)
        if decoding.temperature:
            own = (self.running[slot] for slot in slots)
            draws = [r.draws.at(len(r.completion.token_ids), final.shape[1]) for r in own]
            chosen = sample(logits, draws, decoding)
        else:
            chosen = logits.max(-1).indices
        if not decoding.logprobs:
            return chosen.tolist(), [[]] * len(slots)
        if decoding.tempered_logprobs and decoding.temperature:
            logits = logits / decoding.temperature
        logprobs = logits.gather(-1, chosen[..., None])[..., 0] - logits.logsumexp(-1)
        return chosen.tolist(), logprobs.tolist()

    def _commit(self, slot: int, tokens: list[int], logprobs: list[float]) -> None:
        """Append tokens up to a stop token or the limit."""
        running = self.running[slot]
        completion = running.completion
        for taken, token in enumerate(tokens):
            running.tokens.append(token)
            completion.token_ids.append(token)
            completion.logprobs += logprobs[taken : taken + 1]
            if token in self.stop_tokens or len(completion.token_ids) == running.limit:
                completion.done = True
                del self.running[slot]
                self.free.append(slot)
                break
        if self.decoding.keep_states is not None:
            for name, states in self.slots.states.items():
                kept = states[slot, : len(running.tokens) - 1]
                completion.states[name] = kept.to("cpu", copy=True) if completion.done else kept
