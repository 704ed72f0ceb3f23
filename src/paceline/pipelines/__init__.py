"""The functions behind the commands."""

from paceline.pipelines.bench import bench
from paceline.pipelines.draft import Drafted, draft
from paceline.pipelines.draft_run import TrainedDraft
from paceline.pipelines.generate import Answer, generate
from paceline.pipelines.optimize import optimize
from paceline.pipelines.pack import Packing, pack
from paceline.pipelines.recipe import DraftRecipe, Lora, SftRecipe
from paceline.pipelines.sft_run import Trained
from paceline.pipelines.train import train

__all__ = [
    "Answer",
    "DraftRecipe",
    "Drafted",
    "Lora",
    "Packing",
    "SftRecipe",
    "Trained",
    "TrainedDraft",
    "bench",
    "draft",
    "generate",
    "optimize",
    "pack",
    "train",
]
