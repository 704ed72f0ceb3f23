"""The EAGLE-3 draft model (arXiv 2503.01840), with the norms of its version 3.1."""

import torch
from torch import Tensor, nn

from paceline.draft.compiling import compiled_for_training
from paceline.draft.config import Eagle3Config
from paceline.draft.layers import Attend, Norm, pick
from paceline.draft.model import Draft


class Eagle3(Draft):
    """Row t reads the target's states at t and token t + 1, and predicts token t + 2."""

    config: Eagle3Config

    def __init__(self, config: Eagle3Config) -> None:
        super().__init__(config, paired=True)
        self.input_norm = Norm(config, self.fc.in_features) if config.norm_before_fc else None
        self.fc_norm = nn.ModuleList(Norm(config) for _ in config.taps if config.fc_norm)
        # `fc` can learn any scale that they could, and its inputs then need no gradient.
        self.fc_norm.requires_grad_(False)

    @compiled_for_training
    def combine(self, taps: Tensor) -> Tensor:
        """The target's states `[rows, taps, width]` as the first step's hidden state."""
        x = taps.to(dtype := self.norm.weight.dtype).flatten(1)
        if self.input_norm is not None:
            x = self.input_norm(x)
        if self.fc_norm:
            parts = zip(self.fc_norm, x.chunk(len(self.fc_norm), -1), strict=True)
            x = torch.cat([norm(part) for norm, part in parts], -1)
        return self.fc(x).to(dtype)

    def forward(
        self,
        embeddings: Tensor,
        hidden: Tensor,
        positions: Tensor,
        attend: Attend,
        rows: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """One drafting step: what the head reads, and the next step's hidden state.

        With `rows`, the last layer has queries and results for those alone.
        """
        turn = self.rotary(positions)
        for index, layer in enumerate(self.layers):
            kept = rows if index == len(self.layers) - 1 else None
            q, k, v = layer.project(hidden, turn, None if index else embeddings, kept)
            residual = pick(hidden, kept)
            if self.config.norm_before_residual and not index:
                residual = layer.hidden_norm(residual)
            hidden = layer.finish(residual, attend(index, q, k, v))
        states = self.norm(hidden)
        return states, states if self.config.norm_output else hidden
