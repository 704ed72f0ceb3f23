"""Drafting: each trained method's way from the target's states to its next guesses."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from paceline.draft import DFlash, Draft, Eagle3
from paceline.quant import FUSED
from paceline.specdecode.cache import PREFILL_TOKENS, Slots, Span, example_inputs
from paceline.specdecode.compilation import Compilable, Compiler
from paceline.specdecode.graphs import Graphs
from paceline.specdecode.kernels import ops
from paceline.specdecode.linear import light_copy, with_kernels
from paceline.specdecode.sharing import (
    maybe_share_target_embed,
    share_target_lm_head,
)
from paceline.specdecode.target import Target

_READ_ROWS = 16  # Reading a few rows again costs less than recording a pass of a new size.


def _with_states(
    slots: Slots, following: Tensor, places: Tensor
) -> tuple[Tensor, Tensor, Span, list[Tensor]]:
    span = Span(places, following.shape[1])
    return slots.states["taps"][span.index].flatten(0, 1), following, span, slots.draft


class Drafter(ABC):
    """Reads the target's states only when it is asked to guess, so an idle draft costs nothing."""

    fused: Sequence[Sequence[str]] = FUSED

    def __init__(self, draft: Draft, target: Target, own_head: bool) -> None:
        self.config, self.taps, self.device = draft.config, draft.config.taps, target.device
        joined: Any = light_copy(draft)
        joined.has_own_embed_tokens, joined.has_own_lm_head = self.config.own_embedding, own_head
        maybe_share_target_embed(joined, joined, target.body)
        head = target.stored_head
        self.shares_head = share_target_lm_head(joined, head, None) is not None
        if self.shares_head:  # Reading it is most of a guess's cost.
            joined.has_own_lm_head = False
            share_target_lm_head(joined, head, "int8")
        self.draft: Any = with_kernels(
            joined, target.device, target.dtype, self.fused, target.body.embed_tokens.weight
        )
        self.embedding = self.draft.embed_tokens.weight

    def catch_up(self, slots: Slots, sequences: Mapping[int, list[int]], backlog: int) -> None:
        """Read all but the last row of each sequence that is more than `backlog` rows behind."""
        shortest = min(map(len, sequences.values())) - 1
        for slot, tokens in sequences.items():
            if len(tokens) - 1 - slots.read[slot] > min(backlog, shortest):
                while count := min(len(tokens) - 2 - slots.read[slot], PREFILL_TOKENS):
                    end = slots.read[slot] + count
                    length = min(count + -count % _READ_ROWS, end)
                    rows = self._rows(slots, {slot: (tokens, end)}, length)
                    self.read(*_with_states(slots, *rows))

    def propose(
        self, slots: Slots, sequences: Mapping[int, list[int]], count: int, graphs: Graphs
    ) -> list[list[int]]:
        """After `catch_up`. A sequence with fewer unread rows than another reads some again."""
        ends = {slot: (tokens, len(tokens) - 1) for slot, tokens in sequences.items()}
        length = max(end - slots.read[slot] for slot, (_, end) in ends.items())

        def guess(following: Tensor, places: Tensor, count: int) -> Tensor:
            return self.guess(*_with_states(slots, following, places), count)

        guesses: list[list[int]] = graphs(guess, *self._rows(slots, ends, length), count).tolist()
        return guesses

    def _rows(
        self, slots: Slots, ends: Mapping[int, tuple[list[int], int]], length: int
    ) -> tuple[Tensor, Tensor]:
        """The next tokens and places of the `length` rows before each end, now counted as read."""
        span = slots.span([(slot, end - length) for slot, (_, end) in ends.items()], length)
        following = [tokens[end - length + 1 : end + 1] for tokens, end in ends.values()]
        for slot, (_, end) in ends.items():
            slots.read[slot] = end
        return torch.tensor(following, device=self.device), span.places

    @abstractmethod
    def read(self, taps: Tensor, following: Tensor, span: Span, caches: list[Tensor]) -> Any:
        """Cache `taps[rows, taps, width]`. `following[sequences, length]` has each next token."""

    @abstractmethod
    def guess(
        self, taps: Tensor, following: Tensor, span: Span, caches: list[Tensor], count: int
    ) -> Tensor:
        """`read`, and then guess `[sequences, count]` tokens."""

    def _compile(self, step: Compilable, target: Target, compiler: Compiler, states: int) -> None:
        """`step` takes that many tensors of states, then positions, places and the caches."""
        positions, (cache, places) = example_inputs(self.config.layer, self.device, target.dtype)
        rows = self.draft.embed(torch.zeros_like(positions), self.embedding), [0]
        caches = [cache] * len(self.draft.layers)
        compiler.compile(step, "draft", *[rows] * states, (positions, [0]), places, *caches)


class _Eagle3Step(nn.Module):
    def __init__(self, draft: Eagle3) -> None:
        super().__init__()
        self.draft = draft

    def forward(
        self, embeddings: Tensor, hidden: Tensor, positions: Tensor, places: Tensor, *caches: Tensor
    ) -> tuple[Tensor]:
        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            window = self.draft.config.windows[layer]
            return ops.attention(q, k, v, caches[layer], places, q.shape[-1] ** -0.5, window)

        return (torch.stack(self.draft(embeddings, hidden, positions, attend)),)


class Eagle3Drafter(Drafter):
    """Guesses one token after another."""

    def __init__(
        self, draft: Eagle3, target: Target, compiler: Compiler | None, own_head: bool
    ) -> None:
        super().__init__(draft, target, own_head)
        self.step, self.vocabulary = Compilable(_Eagle3Step(self.draft)), self.draft.vocabulary
        if compiler:
            self._compile(self.step, target, compiler, states=2)

    def read(self, taps: Tensor, following: Tensor, span: Span, caches: list[Tensor]) -> Tensor:
        """Returns what the head reads, and the next step's hidden state, for each last row."""
        hidden = self.draft.combine(taps).contiguous()
        embeddings = self.draft.embed(following.flatten(), self.embedding)
        [both] = self.step(embeddings, hidden, span.positions, span.places, *caches)
        return both[:, span.length - 1 :: span.length].contiguous()

    def guess(
        self, taps: Tensor, following: Tensor, span: Span, caches: list[Tensor], count: int
    ) -> Tensor:
        both, guesses = self.read(taps, following, span, caches), []
        slots, positions = span.places[:, 0], span.index[1][:, -1]
        while True:
            guesses.append(self.vocabulary[self.draft.lm_head(both[0]).max(-1).indices])
            if len(guesses) == count:
                return torch.stack(guesses, 1)
            embeddings, positions = self.draft.embed(guesses[-1], self.embedding), positions + 1
            places = torch.stack([slots, positions], 1)
            [both] = self.step(embeddings, both[1], positions, places, *caches)


class _BlockPass(nn.Module):
    def __init__(self, draft: DFlash) -> None:
        super().__init__()
        self.draft = draft

    def forward(
        self, embeddings: Tensor, positions: Tensor, places: Tensor, *caches: Tensor
    ) -> tuple[Tensor]:
        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            sight = self.draft.config.windows[layer], self.draft.config.is_causal(layer)
            return ops.attention(q, k, v, caches[layer], places, q.shape[-1] ** -0.5, *sight)

        return (self.draft(embeddings, positions, attend),)


class BlockDrafter(Drafter):
    """DFlash's and DSpark's. As in vLLM, a block has only the slots that its guesses need."""

    fused = tuple([name for name in names if name != "q_proj"] for names in FUSED)  # for `read`

    def __init__(
        self, draft: DFlash, target: Target, compiler: Compiler | None, own_head: bool
    ) -> None:
        super().__init__(draft, target, own_head)
        self.step = Compilable(_BlockPass(self.draft))
        if compiler:
            self._compile(self.step, target, compiler, states=1)

    def read(self, taps: Tensor, following: Tensor, span: Span, caches: list[Tensor]) -> None:
        """This replaces the keys of the block before."""
        for (k, v), cache in zip(self.draft.context(taps, span.positions), caches, strict=True):
            ops.store(k, v, cache, span.places)

    def guess(
        self, taps: Tensor, following: Tensor, span: Span, caches: list[Tensor], count: int
    ) -> Tensor:
        self.read(taps, following, span, caches)
        tokens = self.draft.blocks(anchors := following[:, -1], count)
        places = torch.stack([span.places[:, 0], span.places[:, 1] + span.length], 1)
        embeddings = self.draft.embed(tokens.flatten(), self.embedding)
        [states] = self.step(embeddings, Span(places, tokens.shape[1]).positions, places, *caches)
        return self.draft.guess(states.unflatten(0, tokens.shape)[:, -count:], anchors)


def drafter_for(
    draft: Any, target: Target, compiler: Compiler | None, own_head: bool = True
) -> Drafter:
    """Even with `own_head`, a head that equals the target's is shared."""
    kind = BlockDrafter if isinstance(draft, DFlash) else Eagle3Drafter
    return kind(draft, target, compiler, own_head)
