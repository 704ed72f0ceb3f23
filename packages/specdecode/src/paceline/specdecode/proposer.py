"""Drafting with EAGLE-3."""

import torch
from torch import Tensor, nn

from paceline.draft import Eagle3
from paceline.seqpack import InputError
from paceline.specdecode.cache import Span, example_inputs
from paceline.specdecode.compilation import Compilable
from paceline.specdecode.kernels import ops
from paceline.specdecode.linear import with_kernels
from paceline.specdecode.target import Target


class _Step(nn.Module):
    """One pass of the draft over its cache: each row's next state, and its likeliest token."""

    def __init__(self, draft: Eagle3) -> None:
        super().__init__()
        self.draft = draft

    def forward(
        self, embeddings: Tensor, hidden: Tensor, positions: Tensor, cache: Tensor, places: Tensor
    ) -> tuple[Tensor, Tensor]:
        q, k, v = self.draft.project(embeddings, hidden, positions)
        window = self.draft.config.layer.sliding_window
        attended = ops.attention(q, k, v, cache, places, q.shape[-1] ** -0.5, window)
        hidden = self.draft.finish(hidden, attended)
        return hidden, self.draft.vocabulary[self.draft.lm_head(hidden).argmax(-1)]


class Eagle3Proposer:
    """Guesses the draft's likeliest tokens. It reads the target's embedding, and holds no copy."""

    def __init__(self, draft: Eagle3, target: Target, compiled: bool) -> None:
        self.config, self.target = draft.config, target
        for name in ("hidden_size", "vocab_size"):
            if (own := getattr(self.config.layer, name)) != (due := getattr(target.config, name)):
                raise InputError(f"The draft's {name} is {own}, but the target's is {due}.")
        if max(self.config.taps) >= target.config.num_hidden_layers:
            raise InputError(f"The draft reads layer {max(self.config.taps)}. The target has none.")
        self.draft = with_kernels(draft, target.device, target.dtype)
        self.step = Compilable(_Step(self.draft))
        if compiled:
            positions, cached = example_inputs(self.config.layer, target.device, target.dtype)
            rows = target.embed(torch.zeros_like(positions))
            self.step.compile((rows, [0]), (rows, [0]), (positions, [0]), *cached)

    def propose(
        self, taps: Tensor, next_tokens: Tensor, span: Span, cache: Tensor, last: Tensor, count: int
    ) -> Tensor:
        """Read a target pass, then guess `[sequences, count]` tokens from each one's row `last`.

        `next_tokens[s, t]` follows the token of `taps[s, t]`. Rows after `last` hold rejected
        tokens: no earlier row sees them, and they get replaced.
        """
        hidden = self.draft.combine(taps.flatten(0, 1)).contiguous()
        embeddings = self.target.embed(next_tokens.flatten())
        hidden, tokens = self.step(embeddings, hidden, span.positions, cache, span.places)
        rows = torch.arange(len(last), device=last.device) * span.length + last
        hidden, guesses = hidden[rows], [tokens[rows]]
        slots, positions = span.places[:, 0], span.places[:, 1] + last
        for _ in range(count - 1):
            positions = positions + 1
            embeddings, places = self.target.embed(guesses[-1]), torch.stack([slots, positions], 1)
            hidden, tokens = self.step(embeddings, hidden, positions, cache, places)
            guesses.append(tokens)
        return torch.stack(guesses, 1)
