"""Chunked losses over a linear head."""

from paceline.seqpack.losses.head import Head
from paceline.seqpack.losses.linear import linear_cross_entropy, linear_kl, linear_log_probs

__all__ = ["Head", "linear_cross_entropy", "linear_kl", "linear_log_probs"]
