"""How canvases are corrupted and scored."""

import math
from dataclasses import dataclass

from paceline.diffusion.corruption import NOISE_MAX, NOISE_MIN, check_noise_range
from paceline.diffusion.variants import Variant, check_variant
from paceline.seqpack import InputError


@dataclass(frozen=True)
class Settings:
    """The defaults are those of the published fine-tuning recipe."""

    variant: Variant = "base-sft"
    noise_min: float = NOISE_MIN
    noise_max: float = NOISE_MAX
    weight_clip: float | None = None
    self_conditioning: float = 0.5  # the share of examples that get a first pass
    decoder_loss_weight: float = 1.0
    encoder_loss_weight: float = 1.0

    def __post_init__(self) -> None:
        check_variant(self.variant)
        check_noise_range(self.noise_min, self.noise_max)
        if not 0 <= self.self_conditioning <= 1:
            raise InputError(f"self_conditioning is {self.self_conditioning}. Use 0 to 1.")
        if self.weight_clip is not None and not self.weight_clip > 0:
            raise InputError(f"weight_clip is {self.weight_clip}, but must be above 0.")
        for name in ("decoder_loss_weight", "encoder_loss_weight"):
            if not 0 <= getattr(self, name) < math.inf:
                raise InputError(f"{name} is {getattr(self, name)}, but must be 0 or more.")
        if not self.decoder_loss_weight + self.encoder_loss_weight:
            raise InputError("decoder_loss_weight and encoder_loss_weight are both 0. Raise one.")
