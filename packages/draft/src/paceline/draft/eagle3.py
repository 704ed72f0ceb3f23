"""The EAGLE-3 draft model (arXiv 2503.01840), with the norms of its version 3.1.

Attention is left to the caller, between `project` and `finish`: training attends over a packed
row, and an engine over its cache. Module names are those of the checkpoint.
"""

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.models.mistral.modeling_mistral import (
    MistralMLP,
    MistralRotaryEmbedding,
    rotate_half,
)

from paceline.draft.config import Eagle3Config


def _norm(config: PreTrainedConfig) -> nn.RMSNorm:
    return nn.RMSNorm(config.hidden_size, config.rms_norm_eps)


class _Projections(nn.Module):
    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        width, size = config.hidden_size, config.head_dim
        self.q_proj = nn.Linear(2 * width, config.num_attention_heads * size, bias=False)
        self.k_proj = nn.Linear(2 * width, config.num_key_value_heads * size, bias=False)
        self.v_proj = nn.Linear(2 * width, config.num_key_value_heads * size, bias=False)
        self.o_proj = nn.Linear(config.num_attention_heads * size, width, bias=False)


class _Layer(nn.Module):
    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        self.input_layernorm, self.hidden_norm = _norm(config), _norm(config)
        self.self_attn = _Projections(config)
        self.post_attention_layernorm = _norm(config)
        self.mlp = MistralMLP(config)


class Eagle3(nn.Module):
    """Row t reads the target's states at t and token t + 1, and predicts token t + 2.

    It has no embedding of its own: callers pass in the target's.
    """

    def __init__(self, config: Eagle3Config) -> None:
        super().__init__()
        self.config, width = config, config.layer.hidden_size
        self.fc_norm = nn.ModuleList(_norm(config.layer) for _ in config.taps)
        self.fc = nn.Linear(len(config.taps) * width, width, bias=False)
        self.layers = nn.ModuleList([_Layer(config.layer)])
        self.norm = _norm(config.layer)
        self.lm_head = nn.Linear(width, config.draft_vocab_size, bias=False)
        self.rotary = MistralRotaryEmbedding(config.layer)  # type: ignore[arg-type]
        # Offsets: target id = draft id + d2t[draft id].
        self.d2t = nn.Buffer(torch.zeros(config.draft_vocab_size, dtype=torch.long))

    @classmethod
    def for_target(cls, target: PreTrainedConfig, head: Tensor, vocabulary: Tensor) -> "Eagle3":
        """A new draft over the ids in `vocabulary`, which keeps those rows of the target's head."""
        draft = cls(Eagle3Config.for_target(target, len(vocabulary)))
        draft.d2t.copy_(vocabulary - torch.arange(len(vocabulary)))
        draft.lm_head.weight.requires_grad_(False).copy_(head.detach()[vocabulary])
        return draft

    @property
    def layer(self) -> _Layer:
        return self.layers[0]  # type: ignore[return-value]

    @property
    def vocabulary(self) -> Tensor:
        """The target's id of each draft id."""
        return self.d2t + torch.arange(len(self.d2t), device=self.d2t.device)

    def combine(self, taps: Tensor) -> Tensor:
        """The target's states `[rows, taps, width]` as the first step's hidden state."""
        normed = [norm(state) for norm, state in zip(self.fc_norm, taps.unbind(1), strict=True)]
        return self.fc(torch.cat(normed, -1))

    def project(
        self, embeddings: Tensor, hidden: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Rotated queries and keys, and values, each `[rows, heads, head size]`."""
        layer, heads = self.layer, (-1, self.config.layer.head_dim)
        x = torch.cat([layer.input_layernorm(embeddings), layer.hidden_norm(hidden)], -1)
        q = layer.self_attn.q_proj(x).unflatten(-1, heads)
        k = layer.self_attn.k_proj(x).unflatten(-1, heads)
        v = layer.self_attn.v_proj(x).unflatten(-1, heads)
        cos, sin = self.rotary(q, positions[:, None])
        return q * cos + rotate_half(q) * sin, k * cos + rotate_half(k) * sin, v

    def finish(self, hidden: Tensor, attended: Tensor) -> Tensor:
        """The state that the head reads, which is also the next step's hidden state."""
        layer = self.layer
        hidden = hidden + layer.self_attn.o_proj(attended.flatten(-2))
        return self.norm(hidden + layer.mlp(layer.post_attention_layernorm(hidden)))
