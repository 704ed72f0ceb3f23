"""The functions behind the commands."""

from paceline.pipelines.bench import bench
from paceline.pipelines.generate import Answer, generate
from paceline.pipelines.optimize import optimize

__all__ = ["Answer", "bench", "generate", "optimize"]
