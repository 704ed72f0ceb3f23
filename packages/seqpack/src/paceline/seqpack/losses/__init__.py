"""Chunked losses over a linear head."""

from paceline.seqpack.losses.head import Head
from paceline.seqpack.losses.linear import (
    LOG_FLOOR,
    linear_cross_entropy,
    linear_divergence,
    linear_kl,
    linear_log_probs,
)

__all__ = [
    "LOG_FLOOR",
    "Head",
    "linear_cross_entropy",
    "linear_divergence",
    "linear_kl",
    "linear_log_probs",
]
