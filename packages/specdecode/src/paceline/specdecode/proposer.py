"""Drafting: each method's way from a pass of the target to its next guesses."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from paceline.draft import DFlash, Draft, Eagle3
from paceline.quant import FUSED
from paceline.specdecode.cache import Span, example_inputs
from paceline.specdecode.compilation import Compilable
from paceline.specdecode.kernels import ops
from paceline.specdecode.linear import with_kernels
from paceline.specdecode.target import Target


class _Eagle3Step(nn.Module):
    """One pass of the draft over its cache: each row's next state, and its likeliest token."""

    def __init__(self, draft: Eagle3) -> None:
        super().__init__()
        self.draft = draft

    def forward(
        self, embeddings: Tensor, hidden: Tensor, positions: Tensor, places: Tensor, *caches: Tensor
    ) -> tuple[Tensor, Tensor]:
        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            window = self.draft.config.windows[layer]
            return ops.attention(q, k, v, caches[layer], places, q.shape[-1] ** -0.5, window)

        states, hidden = self.draft(embeddings, hidden, positions, attend)
        return hidden, self.draft.vocabulary[self.draft.lm_head(states).argmax(-1)]


class Eagle3Proposer:
    """Guesses one token after another. It reads the target's embedding, and holds no copy."""

    def __init__(self, draft: Eagle3, target: Target, compiled: bool) -> None:
        self.config, self.embedding = draft.config, target.embedding
        self.draft = with_kernels(draft, target.device, target.dtype)
        self.step = Compilable(_Eagle3Step(self.draft))
        if compiled:
            _compile(self.step, self.draft, target, states=2)

    def propose(
        self,
        taps: Tensor,
        next_tokens: Tensor,
        span: Span,
        caches: Sequence[Tensor],
        last: Tensor,
        count: int,
    ) -> Tensor:
        """Read a target pass, then guess `[sequences, count]` tokens from each one's row `last`.

        `next_tokens[s, t]` follows the token of `taps[s, t]`. Rows after `last` hold rejected
        tokens: no earlier row sees them, and they get replaced.
        """
        hidden = self.draft.combine(taps.flatten(0, 1)).contiguous()
        embeddings = self.draft.embed(next_tokens.flatten(), self.embedding)
        hidden, tokens = self.step(embeddings, hidden, span.positions, span.places, *caches)
        rows = torch.arange(len(last), device=last.device) * span.length + last
        hidden, guesses = hidden[rows], [tokens[rows]]
        slots, positions = span.places[:, 0], span.places[:, 1] + last
        for _ in range(count - 1):
            positions = positions + 1
            embeddings = self.draft.embed(guesses[-1], self.embedding)
            places = torch.stack([slots, positions], 1)
            hidden, tokens = self.step(embeddings, hidden, positions, places, *caches)
            guesses.append(tokens)
        return torch.stack(guesses, 1)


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


class BlockProposer:
    """DFlash's and DSpark's. As in vLLM, a block has only the slots that its guesses need."""

    def __init__(self, draft: DFlash, target: Target, compiled: bool) -> None:
        self.config, self.embedding = draft.config, target.embedding
        fused = [[name for name in names if name != "q_proj"] for names in FUSED]  # for the context
        self.draft = with_kernels(draft, target.device, target.dtype, fused)
        self.step = Compilable(_BlockPass(self.draft))
        if compiled:
            _compile(self.step, self.draft, target, states=1)

    def propose(
        self,
        taps: Tensor,
        next_tokens: Tensor,
        span: Span,
        caches: Sequence[Tensor],
        last: Tensor,
        count: int,
    ) -> Tensor:
        """See `Eagle3Proposer.propose`. The next pass's context replaces the block's own keys."""
        context = self.draft.context(taps.flatten(0, 1), span.positions)
        for (k, v), cache in zip(context, caches, strict=True):
            ops.store(k, v, cache, span.places)
        anchors = next_tokens.gather(1, last[:, None])[:, 0]
        tokens = self.draft.blocks(anchors, count)
        places = torch.stack([span.places[:, 0], span.places[:, 1] + last + 1], 1)
        embeddings = self.draft.embed(tokens.flatten(), self.embedding)
        [states] = self.step(embeddings, Span(places, tokens.shape[1]).positions, places, *caches)
        return self.draft.guess(states.unflatten(0, tokens.shape)[:, -count:], anchors)


Proposer = Eagle3Proposer | BlockProposer


def proposer_for(draft: Draft, target: Target, compiled: bool) -> Proposer:
    if isinstance(draft, DFlash):
        return BlockProposer(draft, target, compiled)
    assert isinstance(draft, Eagle3)
    return Eagle3Proposer(draft, target, compiled)


def _compile(step: Compilable, draft: Draft, target: Target, states: int) -> None:
    """`step` takes that many tensors of states, then positions, places and each layer's cache."""
    positions, (cache, places) = example_inputs(draft.config.layer, target.device, target.dtype)
    rows = draft.embed(torch.zeros_like(positions), target.embedding), [0]
    step.compile(*[rows] * states, (positions, [0]), places, *[cache] * len(draft.layers))
