"""Drafting with EAGLE-3."""

import torch
from torch import Tensor

from paceline.draft import Eagle3
from paceline.seqpack import InputError
from paceline.specdecode.cache import Span
from paceline.specdecode.kernels import ops
from paceline.specdecode.linear import with_kernels
from paceline.specdecode.target import Target


class Eagle3Proposer:
    """Guesses the draft's likeliest tokens. It reads the target's embedding, and holds no copy."""

    def __init__(self, draft: Eagle3, target: Target) -> None:
        self.config, self.target = draft.config, target
        for name in ("hidden_size", "vocab_size"):
            if (own := getattr(self.config.layer, name)) != (due := getattr(target.config, name)):
                raise InputError(f"The draft's {name} is {own}, but the target's is {due}.")
        if max(self.config.taps) >= target.config.num_hidden_layers:
            raise InputError(f"The draft reads layer {max(self.config.taps)}. The target has none.")
        self.draft = with_kernels(draft, target.device, target.dtype)
        self.vocabulary = self.draft.vocabulary

    def read(
        self, taps: Tensor, next_tokens: Tensor, span: Span, cache: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Cache the rows of a target pass. `next_tokens[s, t]` follows that of `taps[s, t]`."""
        hidden = self.draft.combine(taps.flatten(0, 1))
        return hidden, self._attend(next_tokens.flatten(), hidden, span, cache)

    def propose(
        self, taps: Tensor, next_tokens: Tensor, span: Span, cache: Tensor, last: Tensor, count: int
    ) -> Tensor:
        """Read a pass, then guess `[sequences, count]` tokens from each sequence's row `last`.

        Rows after `last` hold rejected tokens. No earlier row sees them, and they get replaced.
        """
        hidden, attended = self.read(taps, next_tokens, span, cache)
        rows = torch.arange(len(last), device=last.device) * span.length + last
        hidden, attended = hidden[rows], attended[rows]
        slots, positions = span.places[:, 0], span.places[:, 1] + last
        guesses: list[Tensor] = []
        for step in range(count):
            if step:
                here = Span(torch.stack([slots, positions + step], 1), length=1)
                attended = self._attend(guesses[-1], hidden, here, cache)
            hidden = self.draft.finish(hidden, attended)
            guesses.append(self.vocabulary[self.draft.lm_head(hidden).max(-1).indices])
        return torch.stack(guesses, 1)

    def _attend(self, tokens: Tensor, hidden: Tensor, span: Span, cache: Tensor) -> Tensor:
        q, k, v = self.draft.project(self.target.embed(tokens), hidden, span.positions)
        return ops.attention(q, k, v, cache, span.places, q.shape[-1] ** -0.5, None)
