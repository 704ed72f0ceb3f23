"""The decoding loop: propose, verify, commit."""

from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import takewhile
from operator import eq

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from paceline.specdecode.cache import Span, cache_shapes
from paceline.specdecode.completion import Completion, Decoding
from paceline.specdecode.proposer import Proposer
from paceline.specdecode.target import Pass, Target

_PREFILL_TOKENS = 512  # bounds the activations of a long prompt


@dataclass
class _Running:
    completion: Completion
    limit: int  # new tokens allowed
    guesses: list[int] = field(default_factory=list)

    @property
    def position(self) -> int:
        """Where the newest token goes. It is the only one that is not yet in the cache."""
        return len(self.completion.prompt_ids) + len(self.completion.token_ids) - 1


class Batch:
    """The sequences being decoded, each in a slot of the cache that is reused once it is done."""

    def __init__(
        self,
        target: Target,
        proposer: Proposer | None,
        decoding: Decoding,
        stop_tokens: Collection[int],
        slots: int,
        length: int,
    ) -> None:
        self.target, self.proposer, self.decoding = target, proposer, decoding
        self.stop_tokens, self.device = stop_tokens, target.device
        self.free = list(range(slots))
        self.running: dict[int, _Running] = {}
        self.taps = proposer.config.taps if proposer else decoding.keep_states or ()
        length += 2 * decoding.speculative_tokens  # Verifying and then drafting each run ahead.

        def caches(config: PreTrainedConfig) -> list[Tensor]:
            shapes = cache_shapes(config, slots, length)
            return [torch.zeros(shape, device=self.device, dtype=target.dtype) for shape in shapes]

        self.layer_caches = caches(target.config)
        self.draft_caches = caches(proposer.config.layer) if proposer else []
        self.last_in_slot: dict[int, Completion] = {}  # whose prompt is still in the caches
        self.generator = torch.Generator(self.device)
        if decoding.seed is None:
            self.generator.seed()
        else:
            self.generator.manual_seed(decoding.seed)

    @torch.inference_mode()
    def admit(self, completion: Completion, limit: int) -> None:
        """Run a prompt, which gives its first token."""
        slot = self.free.pop()
        self.running[slot] = _Running(completion, limit)
        prompt = torch.tensor([completion.prompt_ids], device=self.device)
        for start in range(self._reuse(slot, completion), prompt.shape[1], _PREFILL_TOKENS):
            tokens = prompt[:, start : start + _PREFILL_TOKENS]
            following = prompt[:, start + 1 : start + 1 + _PREFILL_TOKENS]
            span = Span.at([(slot, start)], tokens.shape[1], self.device)
            result = self.target(tokens, span, self.layer_caches, self.taps)
            self._keep(completion, self._on_host(result), 0, span.length)
            if following.shape == tokens.shape:  # More of the prompt follows, for the draft too.
                self._propose([slot], result, following, span, [span.length - 1])
        first = self._choose(result.final[:, -1:])
        self._commit(slot, first[0].tolist())
        self._propose([slot], result, torch.cat([following, first], 1), span, [span.length - 1])
        if not completion.done:  # Otherwise the draft has not read the prompt.
            self.last_in_slot[slot] = completion

    def _reuse(self, slot: int, completion: Completion) -> int:
        """Keep the start that a prompt shares with the slot's last one, and return its length."""
        if (earlier := self.last_in_slot.pop(slot, None)) is None:
            return 0
        same = map(eq, earlier.prompt_ids, completion.prompt_ids)
        # Less one, since a draft's row depends on the token after it.
        count = max(sum(takewhile(bool, same)) - 1, 0)
        if self.decoding.keep_states is not None:
            completion.taps.append(torch.cat(earlier.taps)[:count].clone())
            completion.final.append(torch.cat(earlier.final)[:count].clone())
        return count

    @torch.inference_mode()
    def step(self) -> list[Completion]:
        """Give every running sequence its accepted guesses, and one token of the target's own.

        A guess stands only if it is the very token that the target chose. So greedy output is
        unchanged, and sampled output has the target's distribution.
        """
        running = dict(self.running)
        rows = [[r.completion.token_ids[-1], *r.guesses] for r in running.values()]
        places = [(slot, r.position) for slot, r in running.items()]
        span = Span.at(places, len(rows[0]), self.device)
        tokens = torch.tensor(rows, device=self.device)
        result = self.target(tokens, span, self.layer_caches, self.taps)
        chosen = self._choose(result.final)

        runs, kept = [], self._on_host(result)
        for row, (slot, choices) in enumerate(zip(running, chosen.tolist(), strict=True)):
            guesses, completion = running[slot].guesses, running[slot].completion
            run = next((i for i, g in enumerate(guesses) if g != choices[i]), len(guesses))
            runs.append(run)
            completion.accepted.append(run)
            self._keep(completion, kept, row, self._commit(slot, choices[: run + 1]))
        self._propose(list(running), result, chosen, span, runs)
        return [r.completion for r in running.values()]

    def _choose(self, final: Tensor) -> Tensor:
        logits = self.target.logits(final)
        if temperature := self.decoding.temperature:  # The Gumbel-max trick.
            noise = torch.empty_like(logits).exponential_(generator=self.generator).log_()
            logits = logits - temperature * noise
        return logits.max(-1).indices

    def _commit(self, slot: int, tokens: list[int]) -> int:
        """Append tokens up to a stop token or the limit, and return how many were taken."""
        completion, limit = self.running[slot].completion, self.running[slot].limit
        for taken, token in enumerate(tokens, 1):
            completion.token_ids.append(token)
            if token in self.stop_tokens or len(completion.token_ids) == limit:
                completion.done = True
                del self.running[slot]
                self.free.append(slot)
                return taken
        return len(tokens)

    def _on_host(self, result: Pass) -> Pass | None:
        """A pass's states, if they are to be kept."""
        keeping = self.decoding.keep_states is not None
        return Pass(result.final.cpu(), result.taps.cpu()) if keeping else None

    def _keep(self, completion: Completion, states: Pass | None, row: int, count: int) -> None:
        if states:  # Copies, since a view would keep the whole batch's states alive.
            completion.taps.append(states.taps[row, :count].clone())
            completion.final.append(states.final[row, :count].clone())

    def _propose(
        self, slots: list[int], result: Pass, next_tokens: Tensor, span: Span, last: list[int]
    ) -> None:
        if self.proposer is None or self.running.keys().isdisjoint(slots):
            return
        rows, count = torch.tensor(last, device=self.device), self.decoding.speculative_tokens
        caches = self.draft_caches
        guesses = self.proposer.propose(result.taps, next_tokens, span, caches, rows, count)
        for slot, tokens in zip(slots, guesses.tolist(), strict=True):
            if slot in self.running:
                self.running[slot].guesses = tokens
