"""The images in chat files: finding them, holding their places in the text, and loading them."""

import base64
import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps
from transformers import Gemma4ImageProcessorPil

from paceline.diffusion import Images
from paceline.pipelines.finding import reason
from paceline.pipelines.source import Source
from paceline.seqpack import InputError
from paceline.seqpack.data.files import read_file
from paceline.seqpack.data.messages import as_list, is_blank
from paceline.seqpack.data.rows import plain_name

_COLUMNS, _PARTS, _TAG = ("images", "image"), ("image", "image_url"), "<image>"
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")


@dataclass(frozen=True)
class Picture:
    path: Path
    origin: str  # the row that shows it


@dataclass
class Pictures:
    """`scan` lists the files' images in order. `rewrite` turns each into placeholder tokens."""

    source: Source
    scratch: Path  # for images that a row holds as bytes
    found: list[Picture] = field(default_factory=list)
    digest: Any = field(default_factory=hashlib.sha256)
    _tokens_by_size: dict[tuple[int, int], int] = field(default_factory=dict)

    def scan(self, files: Sequence[Path]) -> None:
        for file in files:
            for origin, row in read_file(file):
                for picture in self._converted(row, file, origin)[1]:
                    with _opened(picture) as image:
                        image.load()  # A damaged file would otherwise end the run half-way.
                    self.found.append(picture)
                    self.digest.update(hashlib.sha256(picture.path.read_bytes()).digest())
        if self.found:
            self.digest.update(self._processor.to_json_string().encode())

    def rewrite(self, row: Any, file: Path, origin: str) -> Any:
        return self._converted(row, file, origin)[0]

    def load(self, first: int, stop: int) -> Images:
        def pixels(picture: Picture) -> Image.Image:
            with _opened(picture) as image:
                return ImageOps.exif_transpose(image)  # The processor puts transparency on white.

        made = self._processor([*map(pixels, self.found[first:stop])], return_tensors="pt")
        return Images(made["pixel_values"], made["image_position_ids"])

    def _converted(self, row: Any, file: Path, origin: str) -> tuple[Any, list[Picture]]:
        """A part may hold its image. Otherwise it, or a tag, stands for the column's next."""
        if not isinstance(row, dict):
            return row, []
        given = [value for name, value in row.items() if plain_name(name) in _COLUMNS]
        column: Any = next((value for value in given if not is_blank(value)), [])
        if isinstance(column, str) and column.startswith("["):
            column = as_list(column, "images", origin)  # A table's cell holds it as JSON.
        listed, shown = list(column) if isinstance(column, list) else [column], []

        def placeholder(reference: Any = None) -> str:
            if not (reference or listed):
                raise InputError(f"{origin} has an image's placeholder, but no image for it.")
            shown.append(self._picture(reference or listed.pop(0), file, origin))
            return self._layout.replace(self._marks[1], self._tokens(shown[-1]))

        def converted(value: Any) -> Any:
            if isinstance(value, str):
                self._check_text(value, origin)
            if isinstance(value, str) and given:
                first, *rest = value.split(_TAG)
                return first + "".join(placeholder() + text for text in rest)
            if isinstance(value, dict):
                return {key: converted(item) for key, item in value.items()}
            if not isinstance(value, list):
                return value
            if not any(map(_is_image, value)):
                return list(map(converted, value))
            return "".join(
                placeholder(_held(p)) if _is_image(p) else converted(_text(p, origin))
                for p in value
            )

        row = {name: value for name, value in row.items() if plain_name(name) not in _COLUMNS}
        for name in row:
            before, row[name] = len(shown), converted(row[name])
            if 0 < before < len(shown):  # The template's order of the columns is not the row's.
                raise InputError(f"{origin} shows images in two columns. Give it as `messages`.")
        if listed:
            raise InputError(
                f"{origin} has an image without its placeholder. "
                f'Put {_TAG} in the text, or {{"type": "image"}} among the parts.'
            )
        return row, shown

    def _picture(self, reference: Any, file: Path, origin: str) -> Picture:
        if isinstance(reference, dict):
            reference = reference.get("bytes") or reference.get("path") or reference.get("url")
        if isinstance(reference, str) and reference.startswith("data:"):
            try:
                reference = base64.b64decode(reference.partition(",")[2])
            except ValueError as error:
                raise InputError(f"{origin} has an image that is not base64: {error}") from error
        if isinstance(reference, bytes):
            (path := self.scratch / hashlib.sha256(reference).hexdigest()).write_bytes(reference)
            return Picture(path, origin)
        if not isinstance(reference, str) or "://" in reference:
            raise InputError(
                f"{origin} has the image {repr(reference)[:80]}. Give a file's path or a data: "
                "URL. Nothing is downloaded."
            )
        folder = os.path.normpath(file.absolute().parent)
        if not (path := Path(os.path.normpath(Path(folder, reference)))).is_relative_to(folder):
            raise InputError(
                f"{origin} has the image {reference}, outside its folder. Move it there."
            )
        return Picture(path, origin)

    def _check_text(self, text: str, origin: str) -> None:
        if found := [mark for mark in self._known_marks if mark in text]:
            raise InputError(
                f"{origin} has {found[0]} in its text. Mark an image's place with {_TAG}."
            )

    def _tokens(self, picture: Picture) -> str:
        with _opened(picture) as image:
            if image.size not in self._tokens_by_size:
                made = self._processor(Image.new("RGB", image.size))
                self._tokens_by_size[image.size] = int(made["num_soft_tokens_per_image"][0])
        opening, token, closing = self._marks
        return opening + token * self._tokens_by_size[image.size] + closing

    @cached_property
    def _processor(self) -> Any:
        try:
            return Gemma4ImageProcessorPil.from_pretrained(self.source.base or self.source.name)
        except OSError as error:
            raise InputError(
                "The data has images, but the model has no image processor."
            ) from error

    @cached_property
    def _known_marks(self) -> list[str]:
        config, added = self.source.config, self.source.tokenizer.added_tokens_decoder
        ids = (config.boi_token_id, config.image_token_id, config.eoi_token_id)
        return [str(added[number]) for number in ids if number in added]

    @property
    def _marks(self) -> list[str]:
        """The tokens that open an image, stand for a piece of it, and close it."""
        if len(self._known_marks) < 3:
            raise InputError("The data has images, but the model's tokenizer has no image tokens.")
        return self._known_marks

    @cached_property
    def _layout(self) -> str:
        """What the chat template writes for an image: its token, and any space around it."""
        token, edge = self._marks[1], {"type": "text", "text": "PacelineEdge"}
        chat: Any = [{"role": "user", "content": [edge, {"type": "image"}, edge]}]
        pieces = str(self.source.tokenizer.apply_chat_template(chat, tokenize=False))
        return next((piece for piece in pieces.split(edge["text"]) if token in piece), token)


def _is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _PARTS


def _held(part: dict[str, Any]) -> Any:
    return next(filter(None, map(part.get, (*_PARTS, "url", "path"))), None)


def _text(part: Any, origin: str) -> str:
    if not (isinstance(part, dict) and isinstance(part.get("text"), str)):
        raise InputError(f"{origin}: expected text or an image, but found {repr(part)[:80]}.")
    return str(part["text"]).strip()  # as Gemma's template does


@contextmanager
def _opened(picture: Picture) -> Iterator[Image.Image]:
    try:
        if not picture.path.is_file():
            raise FileNotFoundError(f"{picture.path} is not a file.")
        with Image.open(picture.path, formats=_FORMATS) as image:
            yield image
    except InputError:
        raise
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{picture.origin}: cannot read its image: {reason(error)}") from error
