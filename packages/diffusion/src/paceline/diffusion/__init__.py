"""Fine-tuning DiffusionGemma on whole answers, and Megatron Bridge's step under its own names."""

from paceline.diffusion.adapters import lora_targets
from paceline.diffusion.batch import CanvasBatch
from paceline.diffusion.collator import CanvasCollator, ImageExample, canvas_spans
from paceline.diffusion.corruption import corrupt_canvas, noise_seed
from paceline.diffusion.hooks import check_trainable
from paceline.diffusion.images import Images
from paceline.diffusion.objective import diffusion_objective
from paceline.diffusion.sampling import sample
from paceline.diffusion.settings import Settings
from paceline.diffusion.step import forward_step, get_batch_from_iterator, next_microbatch_index
from paceline.diffusion.step_loss import NonFiniteLoss, diffusion_loss_function
from paceline.diffusion.variants import Variant

__all__ = [
    "CanvasBatch",
    "CanvasCollator",
    "ImageExample",
    "Images",
    "NonFiniteLoss",
    "Settings",
    "Variant",
    "canvas_spans",
    "check_trainable",
    "corrupt_canvas",
    "diffusion_loss_function",
    "diffusion_objective",
    "forward_step",
    "get_batch_from_iterator",
    "lora_targets",
    "next_microbatch_index",
    "noise_seed",
    "sample",
]
