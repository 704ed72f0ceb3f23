"""The one training loop."""

from paceline.train.loop import Schedule, Step, train

__all__ = ["Schedule", "Step", "train"]
