"""The one training loop, with its checkpoints and its log."""

from paceline.train.checkpoint import load_checkpoint, save_checkpoint
from paceline.train.log import MetricsLog
from paceline.train.loop import Schedule, Step, evaluate, train
from paceline.train.step import mixed_precision

__all__ = [
    "MetricsLog",
    "Schedule",
    "Step",
    "evaluate",
    "load_checkpoint",
    "mixed_precision",
    "save_checkpoint",
    "train",
]
