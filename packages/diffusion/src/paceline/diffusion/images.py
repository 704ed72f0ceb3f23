"""Images as the vision tower takes them, and the tokens that hold their places."""

from typing import Any, NamedTuple

from torch import Tensor

from paceline.seqpack import InputError


class Images(NamedTuple):
    """What Gemma 4's image processor returns."""

    pixel_values: Tensor  # [images, patches, a patch's pixels]
    position_ids: Tensor  # [images, patches, 2], and -1 where a patch is padding

    def check(self, input_ids: Tensor, config: Any, origin: str) -> None:
        patches = int((self.position_ids[..., 0] >= 0).sum())
        needed = patches // config.vision_config.pooling_kernel_size**2
        check_placeholders(int((input_ids == config.image_token_id).sum()), needed, origin)


def check_placeholders(found: int, needed: int, origin: str) -> None:
    if found != needed:
        raise InputError(
            f"{origin} has {found} image placeholder tokens, but its images need {needed}."
        )
