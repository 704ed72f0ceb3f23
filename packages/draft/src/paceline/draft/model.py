"""What the draft models have in common."""

from typing import Any

import torch
from torch import Tensor, nn

from paceline.draft.config import DraftConfig
from paceline.draft.layers import Layer, Norm
from paceline.draft.rotary import Rotary


class Draft(nn.Module):
    """`fc` reads the target's states, and a frozen head covers the draft's own vocabulary."""

    def __init__(self, config: DraftConfig, paired: bool = False) -> None:
        super().__init__()
        self.config, width = config, config.layer.hidden_size
        self.fc = nn.Linear(len(config.taps) * width, width, bias=False)
        depth = range(config.layer.num_hidden_layers)
        self.layers: Any = nn.ModuleList(Layer(config, paired and not index) for index in depth)
        self.norm = Norm(config)
        self.lm_head = nn.Linear(width, config.draft_vocab_size, bias=False).requires_grad_(False)
        self.rotary = Rotary(config.layer)
        # Offsets: target id = draft id + d2t[draft id].
        self.d2t = nn.Buffer(torch.zeros(config.draft_vocab_size, dtype=torch.long))
        if config.own_embedding:
            self.embed_tokens = nn.Embedding(config.layer.vocab_size, width).requires_grad_(False)

    @property
    def vocabulary(self) -> Tensor:
        """The target's id of each draft id."""
        return self.d2t + torch.arange(len(self.d2t), device=self.d2t.device)

    def embed(self, tokens: Tensor, embedding: Tensor) -> Tensor:
        """`embedding` is the target's weight. As in vLLM, Gemma's scale is not applied to it."""
        table = self.embed_tokens.weight if self.config.own_embedding else embedding
        return table[tokens].to(self.norm.weight.dtype)

    def readout(self, states: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
        """Inputs and a weight whose product is the logits of the tokens after `previous`."""
        return states, self.lm_head.weight
