"""The decoder layer that every method is built from. Module names are those of the checkpoint.

Attention is left to the caller, between `project` and `finish`: training attends over a packed
row, and an engine over its cache.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from paceline.draft.compiling import compiled_for_training
from paceline.draft.config import DraftConfig
from paceline.draft.rotary import rotate

# Takes a layer's index, then its queries, keys and values. All are `[rows, heads, size]`.
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


class Norm(nn.RMSNorm):
    def __init__(self, config: DraftConfig, width: int | None = None) -> None:
        super().__init__(width or config.layer.hidden_size, config.layer.rms_norm_eps)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.to(self.weight.dtype))  # Undoes autocast.


class Projections(nn.Module):
    def __init__(self, config: DraftConfig, inputs: int) -> None:
        super().__init__()
        layer, self.size = config.layer, config.layer.head_dim
        self.q_proj = nn.Linear(inputs, layer.num_attention_heads * self.size, bias=False)
        self.k_proj = nn.Linear(inputs, layer.num_key_value_heads * self.size, bias=False)
        self.v_proj = nn.Linear(inputs, layer.num_key_value_heads * self.size, bias=False)
        self.o_proj = nn.Linear(self.q_proj.out_features, layer.hidden_size, bias=False)
        self.q_norm = Norm(config, self.size) if config.qk_norm else nn.Identity()
        self.k_norm = Norm(config, self.size) if config.qk_norm else nn.Identity()

    def queries(self, x: Tensor, turn: Tensor) -> Tensor:
        q = self.q_proj(x).unflatten(-1, (-1, self.size))
        return rotate(self.q_norm(q), turn).to(q.dtype)

    def keys_and_values(self, x: Tensor, turn: Tensor) -> tuple[Tensor, Tensor]:
        k, v = (project(x).unflatten(-1, (-1, self.size)) for project in (self.k_proj, self.v_proj))
        return rotate(self.k_norm(k), turn).to(v.dtype), v


class _Mlp(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(width, inner, bias=False)
        self.up_proj = nn.Linear(width, inner, bias=False)
        self.down_proj = nn.Linear(inner, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nn.Module):
    """A `paired` layer, EAGLE-3's first, reads a token's embedding beside its hidden state."""

    def __init__(self, config: DraftConfig, paired: bool = False) -> None:
        super().__init__()
        width = config.layer.hidden_size
        self.input_layernorm, self.post_attention_layernorm = Norm(config), Norm(config)
        if paired:
            self.hidden_norm = Norm(config)
        self.self_attn = Projections(config, width * (1 + paired))
        self.mlp = _Mlp(width, config.layer.intermediate_size)

    @compiled_for_training
    def project(
        self, hidden: Tensor, turn: Tensor, embeddings: Tensor | None, rows: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Queries for `rows` or for all, and keys and values for all."""
        if embeddings is None:
            x = self.input_layernorm(hidden)
        else:
            x = torch.cat([self.input_layernorm(embeddings), self.hidden_norm(hidden)], -1)
        q = self.self_attn.queries(pick(x, rows), pick(turn, rows))
        return q, *self.self_attn.keys_and_values(x, turn)

    @compiled_for_training
    def finish(self, residual: Tensor, attended: Tensor) -> Tensor:
        hidden = residual + self.self_attn.o_proj(attended.flatten(-2))
        return hidden + self.mlp(self.post_attention_layernorm(hidden))


def pick(x: Tensor, rows: Tensor | None) -> Tensor:
    return x if rows is None else x.index_select(0, rows)
