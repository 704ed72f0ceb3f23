"""A `diffusion` recipe's data, as rows of text and noisy canvases."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from paceline.diffusion import CanvasCollator, ImageExample, canvas_spans
from paceline.diffusion.corruption import Phase
from paceline.pipelines.feeding import Feed, read_splits
from paceline.pipelines.pictures import Pictures
from paceline.pipelines.progress import Progress
from paceline.pipelines.recipe import DiffusionRecipe
from paceline.pipelines.source import Source
from paceline.seqpack import Example, Examples, InputError, PackedBatch, Rewrite


@dataclass(frozen=True)
class CanvasFeed(Feed):
    collator: CanvasCollator
    pictures: dict[tuple[Path, ...], Pictures]  # by the files that hold them

    @classmethod
    def read(
        cls, recipe: DiffusionRecipe, source: Source, scratch: Path, progress: Progress
    ) -> "CanvasFeed":
        if (end := source.tokenizer.eos_token_id) is None:
            raise InputError(
                f"{source.name} has no eos_token, which fills an answer's last canvas."
            )
        pictures: dict[tuple[Path, ...], Pictures] = {}

        def rewrite(files: list[Path]) -> Rewrite:
            progress("Tokenizing")
            found = pictures[tuple(files)] = Pictures(source, scratch)
            found.scan(files)
            return Rewrite(found.rewrite, found.digest.hexdigest())

        collator = CanvasCollator(source.config, end, recipe.loss, recipe.seed)
        feed = cls(recipe, *read_splits(recipe, source, progress, rewrite), collator, pictures)
        for files, places in feed._image_places.items():
            if len(places) != len(pictures[files].found):
                raise InputError(
                    f"The tokens of {files[0]} have {len(places)} image placeholders, but its rows "
                    f"have {len(pictures[files].found)} images. Put each image in a message that "
                    "the chat template shows, and write no image token by hand."
                )
        return feed

    def rows(self, examples: Examples, seed: int | None = None) -> Iterator[list[int]]:
        """Canvases count against the capacity. An example that needs more has a row to itself."""
        needs = self._train_needs if examples is self.train else self._needs(examples)
        return super().rows(replace(examples, lengths=np.array(needs, np.int64)), seed)

    def batches(
        self, examples: Examples, rows: list[list[int]], step: int | None, device: torch.device
    ) -> Iterator[PackedBatch]:
        """Every evaluation has the same noise, so its losses can be compared."""
        phase: Phase = "eval" if step is None else "train"
        first = 0
        for row in rows:
            members = [self._example(examples, item) for item in row]
            yield self.collator(members, device, step=step or 0, phase=phase, first_index=first)
            first += len(row)

    @cached_property
    def _train_needs(self) -> list[int]:
        return self._needs(self.train)

    def _needs(self, examples: Examples) -> list[int]:
        length, capacity = self.collator.config.canvas_length, self.recipe.capacity
        return [
            min(len(example) + length * len(canvas_spans(example.loss_mask, length)), capacity)
            for example in examples
        ]

    @cached_property
    def _image_places(self) -> dict[tuple[Path, ...], np.ndarray]:
        """Where each image opens among all the tokens of its files."""
        opening = self.collator.config.boi_token_id
        splits = (self.train, self.held_out)
        return {tuple(split.files): np.flatnonzero(split.tokens == opening) for split in splits}

    def _example(self, examples: Examples, item: int) -> Example:
        example, start, files = examples[item], examples.starts[item], tuple(examples.files)
        if not len(places := self._image_places[files]):
            return example
        end = int(example.loss_mask.nonzero()[-1]) + 1  # What follows may hold half an image.
        first, stop = np.searchsorted(places, [start, start + end])
        text = example.input_ids[:end], example.loss_mask[:end]
        if first == stop:
            return Example(*text)
        return ImageExample(*text, images=self.pictures[files].load(first, stop))
