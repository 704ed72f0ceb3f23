"""Cutting answers into canvases, and corrupting them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.diffusion.batch import CanvasBatch
from paceline.diffusion.corruption import Phase, corrupt_canvas, hashed_seed
from paceline.diffusion.images import Images, check_placeholders
from paceline.diffusion.settings import Settings
from paceline.seqpack import Example, InputError, collate


@dataclass(frozen=True)
class ImageExample(Example):
    images: Images = field(kw_only=True)


@dataclass(frozen=True)
class _Noised:
    text: Example
    images: Images | None
    spans: list[range]  # each canvas's tokens in the example, without the filling
    x0: Tensor
    xt: Tensor
    t: Tensor
    conditioned: bool


@dataclass(frozen=True)
class CanvasCollator:
    """Each stretch of an example's loss mask is an answer, and starts a canvas.

    An answer's last canvas is filled with `eos_token_id`, which is corrupted and scored like any
    other token: the sampler starts from a canvas that is noise to its end.
    """

    config: Any  # a `DiffusionGemmaConfig`
    eos_token_id: int
    settings: Settings = field(default_factory=Settings)
    seed: int = 0

    def __call__(
        self,
        examples: Sequence[Example],
        device: torch.device | str = "cpu",
        *,
        step: int,
        phase: Phase = "train",
        first_index: int = 0,
    ) -> CanvasBatch:
        """`first_index` is the place of the first example in the step's global batch.

        An example's noise depends on the seed, the phase, the step and its own place alone.
        """
        parts = [
            self._noised(example, hashed_seed(phase, self.seed, step, index), index)
            for index, example in enumerate(examples, first_index)
        ]
        parts.sort(key=lambda part: not part.conditioned)
        row = collate([part.text for part in parts], device)

        def join(tensors: Any) -> Tensor:
            return torch.cat(list(tensors)).to(device, non_blocking=True)

        spans = [span for part in parts for span in part.spans]
        starts, sizes = torch.tensor([(span.start, len(span)) for span in spans]).T
        images = [part.images for part in parts if part.images]
        is_image = torch.cat([part.text.input_ids for part in parts]) == self._image_token
        two_way = images and self.config.text_config.use_bidirectional_attention == "vision"
        return CanvasBatch(
            **vars(row),
            x0=join(part.x0 for part in parts),
            xt=join(part.xt for part in parts),
            t=join(part.t for part in parts),
            canvas_positions=join([starts[:, None] + torch.arange(self.config.canvas_length)]),
            contexts=tuple(
                range(first, first + span.start)
                for first, part in zip(accumulate(row.lengths, initial=0), parts, strict=False)
                for span in part.spans
            ),
            conditioned=sum(len(part.spans) for part in parts if part.conditioned),
            scored_shares=join([(1 / sizes).repeat_interleave(sizes)[: len(row.scored)]]),
            images=Images(*map(join, zip(*images, strict=True))) if images else None,
            image_places=join([is_image.nonzero()[:, 0]]),
            image_blocks=join([_blocks(is_image)]) if two_way else None,
            settings=self.settings,
        )

    @property
    def _image_token(self) -> int:
        return -1 if self.config.image_token_id is None else self.config.image_token_id

    def _noised(self, example: Example, seed: int, index: int) -> _Noised:
        ids, length, settings = example.input_ids, self.config.canvas_length, self.settings
        if not (spans := canvas_spans(example.loss_mask, length)):
            raise InputError(f"Example {index} has no answer: its loss mask is empty.")
        images = self._images(example, spans, f"Example {index}")
        x0 = torch.full((len(spans), length), self.eos_token_id)
        for canvas, span in zip(x0, spans, strict=True):
            canvas[: len(span)] = ids[span.start : span.stop]
        generator = torch.Generator().manual_seed(seed)
        xt, t = corrupt_canvas(
            x0,
            torch.ones_like(x0),
            vocab_size=self.config.text_config.vocab_size,
            noise_min=settings.noise_min,
            noise_max=settings.noise_max,
            generator=generator,
        )
        conditioned = bool(torch.rand((), generator=generator) < settings.self_conditioning)
        # No canvas sees the last one's clean tokens, so only the encoder's own loss needs them.
        learns = settings.encoder_loss_weight > 0
        end = len(ids) if images else spans[-1].stop if learns else spans[-1].start
        text = Example(ids[:end], example.loss_mask[:end].bool() & learns)
        return _Noised(text, images, spans, x0, xt, t, conditioned)

    def _images(self, example: Example, spans: list[range], origin: str) -> Images | None:
        is_image = example.input_ids == self._image_token
        if not isinstance(example, ImageExample):
            check_placeholders(int(is_image.sum()), 0, origin)
            return None
        example.images.check(example.input_ids, self.config, origin)
        if any(is_image[span.start : span.stop].any() for span in spans):
            raise InputError(f"{origin} has an image in an answer. The model writes only text.")
        return example.images


def canvas_spans(loss_mask: Tensor, length: int) -> list[range]:
    """Where an example's canvases lie. Its first token is never in one.

    >>> canvas_spans(torch.tensor([1, 1, 0, 1, 1, 1]), 2)
    [range(1, 2), range(3, 5), range(5, 6)]
    """
    learned = np.concatenate([[False], loss_mask[1:].numpy() != 0, [False]])
    answers = (np.flatnonzero(np.diff(learned)) + 1).reshape(-1, 2).tolist()
    return [
        range(start, min(start + length, stop))
        for first, stop in answers
        for start in range(first, stop, length)
    ]


def _blocks(is_image: Tensor) -> Tensor:
    goes_on = is_image & is_image.roll(1)
    return (~goes_on).cumsum(0)
