"""Generation with exact speculative decoding, straight from quantized weights."""

from paceline.specdecode.completion import Acceptance, Completion, Decoding
from paceline.specdecode.engine import EmbeddedEngine, compute_dtype
from paceline.specdecode.product import runs_natively
from paceline.specdecode.target import check_supported

__all__ = [
    "Acceptance",
    "Completion",
    "Decoding",
    "EmbeddedEngine",
    "check_supported",
    "compute_dtype",
    "runs_natively",
]
