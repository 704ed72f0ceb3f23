"""The functions behind the commands."""

from paceline.pipelines.bench import bench
from paceline.pipelines.fine_tune import Trained, train
from paceline.pipelines.generate import Answer, generate
from paceline.pipelines.optimize import optimize
from paceline.pipelines.pack import Packing, pack
from paceline.pipelines.recipe import Lora, SftRecipe

__all__ = [
    "Answer",
    "Lora",
    "Packing",
    "SftRecipe",
    "Trained",
    "bench",
    "generate",
    "optimize",
    "pack",
    "train",
]
