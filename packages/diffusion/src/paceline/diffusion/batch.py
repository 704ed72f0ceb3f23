"""A row of whole examples, with every canvas of their answers."""

from dataclasses import dataclass

from torch import Tensor

from paceline.diffusion.images import Images
from paceline.diffusion.settings import Settings
from paceline.seqpack import PackedBatch


@dataclass(frozen=True, kw_only=True)
class CanvasBatch(PackedBatch):
    """The packed row is the clean text that the encoder reads, and `scored` its answers.

    Self-conditioned examples come first, so their first pass takes a slice and no gather.
    """

    x0: Tensor  # [canvases, length]
    xt: Tensor  # [canvases, length]
    t: Tensor  # [canvases]
    canvas_positions: Tensor  # [canvases, length]
    contexts: tuple[range, ...]  # for each canvas, the row's tokens that precede it in its example
    conditioned: int  # how many canvases, from the first, get a first pass
    scored_shares: Tensor  # for each of `scored`, 1 over the number of them in its canvas
    images: Images | None
    image_places: Tensor  # indices of the row's placeholder tokens
    image_blocks: Tensor | None  # [tokens]: an image's tokens share a number and see each other
    settings: Settings


def within_window(context: range, window: int | None) -> range:
    """What a sliding layer shows a canvas. It is the same for all of the canvas's tokens.

    >>> within_window(range(10, 30), 8)
    range(23, 30)
    """
    return range(max(context.start, context.stop - window + 1), context.stop) if window else context
