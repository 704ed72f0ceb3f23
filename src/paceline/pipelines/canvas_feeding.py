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
        splits = read_splits(recipe, source, progress, rewrite)
        train, held_out = (_ending_truly(split, source, recipe.capacity) for split in splits)
        if not train:
            raise InputError("No answer fills a canvas before it is cut short. Raise the capacity.")
        feed = cls(recipe, train, held_out, collator, pictures)
        for split in splits:
            feed._check_images(split)
        return feed

    def _check_images(self, examples: Examples) -> None:
        files = tuple(examples.files)
        places, found = self._image_places[files], self.pictures[files].found
        if len(places) != len(found):
            raise InputError(
                f"The tokens of {files[0]} have {len(places)} image placeholders, but its rows "
                f"have {len(found)} images. Put each in a message that the chat template shows."
            )
        if len(learned := np.flatnonzero(examples.mask[places])):
            raise InputError(
                f"{found[learned[0]].origin} has an image in an answer. The model writes only text."
            )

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


def _ending_truly(examples: Examples, source: Source, capacity: int) -> Examples:
    """An answer that was cut short keeps only its whole canvases, so EOS never fills its last."""
    lengths, scored = examples.lengths.copy(), examples.scored_lengths.copy()
    length, ends = source.config.canvas_length, source.tokenizer.added_tokens_decoder
    for item in np.flatnonzero(lengths == min(capacity, source.context or capacity)):
        example = examples[item]
        last = canvas_spans(example.loss_mask, length)[-1]
        cut = last.stop == len(example) and int(example.input_ids[-1]) not in ends
        if cut and len(last) < length:
            lengths[item], scored[item] = last.start, scored[item] - len(last)
    return replace(examples, lengths=lengths, scored_lengths=scored).select(scored > 0)
