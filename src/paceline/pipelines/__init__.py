"""The functions behind the commands."""

from paceline.pipelines.bench import bench
from paceline.pipelines.diffusion_run import TrainedDiffusion
from paceline.pipelines.doctor import Diagnosis, doctor
from paceline.pipelines.draft import Drafted, draft
from paceline.pipelines.draft_run import TrainedDraft
from paceline.pipelines.generate import Answer, generate
from paceline.pipelines.online_run import TrainedOnline
from paceline.pipelines.optimize import optimize
from paceline.pipelines.pack import Packing, pack
from paceline.pipelines.quantize import Quantized, quantize
from paceline.pipelines.recipe import (
    DiffusionRecipe,
    DistillRecipe,
    DraftRecipe,
    GrpoRecipe,
    Lora,
    OnlineDistillRecipe,
    Quant,
    SftRecipe,
    Shape,
)
from paceline.pipelines.serve import serve, serve_command
from paceline.pipelines.sft_run import Trained
from paceline.pipelines.train import train

__all__ = [
    "Answer",
    "Diagnosis",
    "DiffusionRecipe",
    "DistillRecipe",
    "DraftRecipe",
    "Drafted",
    "GrpoRecipe",
    "Lora",
    "OnlineDistillRecipe",
    "Packing",
    "Quant",
    "Quantized",
    "SftRecipe",
    "Shape",
    "Trained",
    "TrainedDiffusion",
    "TrainedDraft",
    "TrainedOnline",
    "bench",
    "doctor",
    "draft",
    "generate",
    "optimize",
    "pack",
    "quantize",
    "serve",
    "serve_command",
    "train",
]
