"""The draft models that guess a whole block in one pass: DFlash, and DSpark (arXiv 2607.05147)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from paceline.draft.compiling import compiled_for_training
from paceline.draft.config import BlockConfig
from paceline.draft.layers import Attend, Norm
from paceline.draft.model import Draft


class DFlash(Draft):
    """A block is the newest token, its anchor, and then mask tokens.

    It sees the target's states at the tokens before its anchor, and all of itself.
    """

    config: BlockConfig

    def __init__(self, config: BlockConfig) -> None:
        super().__init__(config)
        self.hidden_norm = Norm(config)

    @compiled_for_training
    def context(self, taps: Tensor, positions: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each layer's keys and values, from the target's states `[rows, taps, width]`."""
        x = self.hidden_norm(self.fc(taps.to(self.norm.weight.dtype).flatten(1)))
        turn = self.rotary(positions)
        return [layer.self_attn.keys_and_values(x, turn) for layer in self.layers]

    def blocks(self, anchors: Tensor, guesses: int) -> Tensor:
        """The tokens `[anchors, slots]` whose last `guesses` slots each predict one."""
        masks = guesses - self.config.sample_from_anchor
        return F.pad(anchors[:, None], (0, masks), value=self.config.mask_token_id)

    def forward(self, embeddings: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """What the head reads, for the slots of blocks laid end to end."""
        hidden, turn = embeddings, self.rotary(positions)
        for index, layer in enumerate(self.layers):
            hidden = layer.finish(hidden, attend(index, *layer.project(hidden, turn, None, None)))
        return self.norm(hidden)

    def guess(self, states: Tensor, anchors: Tensor) -> Tensor:
        """The likeliest tokens, from the states `[anchors, guesses, width]`."""
        return self.vocabulary[self.lm_head(states).argmax(-1)]


class _MarkovHead(nn.Module):
    def __init__(self, config: BlockConfig) -> None:
        super().__init__()
        self.markov_w1 = nn.Embedding(config.layer.vocab_size, config.markov_rank)
        self.markov_w2 = nn.Linear(config.markov_rank, config.draft_vocab_size, bias=False)


class _ConfidenceHead(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.proj = nn.Linear(inputs, 1)


class DSpark(DFlash):
    """Each guess also shifts the next one's logits, and a head says how likely it is to stand."""

    def __init__(self, config: BlockConfig) -> None:
        super().__init__(config)
        self.markov_head = _MarkovHead(config)
        if config.enable_confidence_head:
            markov = config.markov_rank * config.confidence_head_with_markov
            self.confidence_head = _ConfidenceHead(config.layer.hidden_size + markov)

    def readout(self, states: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
        codes = self.markov_head.markov_w1(previous).expand(*states.shape[:-1], -1)
        weight = torch.cat([self.lm_head.weight, self.markov_head.markov_w2.weight], 1)
        return torch.cat([states, codes], -1), weight

    def confidence(self, inputs: Tensor) -> Tensor:
        """The logit of each guess's acceptance rate, from the inputs that `readout` gave."""
        proj = self.confidence_head.proj
        return proj(inputs[..., : proj.in_features])[..., 0]

    def guess(self, states: Tensor, anchors: Tensor) -> Tensor:
        head, tokens, vocabulary = self.markov_head, [anchors], self.vocabulary
        for logits in self.lm_head(states).unbind(1):
            shift = head.markov_w2(head.markov_w1(tokens[-1]).to(logits.dtype))
            tokens.append(vocabulary[(logits + shift).argmax(-1)])
        return torch.stack(tokens[1:], 1)
