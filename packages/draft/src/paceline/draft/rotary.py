"""Rotary positions, as vLLM applies them to a draft."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from paceline.seqpack import InputError

_FIXED_KINDS = ("default", "linear", "llama3", "proportional", "yarn")


class Rotary(nn.Module):
    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        rope = config.rope_parameters
        kind = "mrope" if "mrope_section" in rope else rope["rope_type"]
        if kind not in _FIXED_KINDS:
            raise InputError(
                f"rope_type is {kind}. A draft takes one of: {', '.join(_FIXED_KINDS)}."
            )
        if kind == "default":  # transformers' own would ignore a partial rotation.
            size = int(config.head_dim * rope.get("partial_rotary_factor", 1.0))
            frequencies, self.gain = rope["rope_theta"] ** -(torch.arange(0, size, 2) / size), 1.0
        else:
            frequencies, self.gain = ROPE_INIT_FUNCTIONS[kind](config)
        self.frequencies = nn.Buffer(frequencies, persistent=False)

    def forward(self, positions: Tensor) -> Tensor:
        """Cosines and sines, as `[rows, 2, pairs]`."""
        angles = positions[:, None] * self.frequencies
        return torch.stack([angles.cos(), angles.sin()], 1) * self.gain


def rotate(x: Tensor, turn: Tensor) -> Tensor:
    """Turn `[rows, heads, size]`. Dimensions past the rotated pairs stay as they are."""
    cos, sin, pairs = turn[:, :1], turn[:, 1:], turn.shape[-1]
    a, b, rest = x.split([pairs, pairs, x.shape[-1] - 2 * pairs], -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1).to(x.dtype)
