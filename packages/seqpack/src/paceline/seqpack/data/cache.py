"""Tokenizing users' data once, into a cache on disk."""

import hashlib
import json
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import numpy as np
from platformdirs import user_cache_path

from paceline.seqpack.data.examples import Examples
from paceline.seqpack.data.files import kind_of
from paceline.seqpack.data.rows import Rewrite, read_samples
from paceline.seqpack.data.sources import Data, find_files
from paceline.seqpack.data.template import ChatTemplate
from paceline.seqpack.data.tokenizing import TrainOn, tokenize
from paceline.seqpack.data.tokens import Tokens
from paceline.seqpack.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_ROWS_A_REPORT = 1000
_FILES = ("tokens", "mask", "sizes")


def load_examples(
    data: Data,
    tokenizer: "PreTrainedTokenizerBase",
    *,
    columns: Mapping[str, str] | None = None,
    train_on: TrainOn = "assistant",
    template_arguments: Mapping[str, Any] | None = None,
    cache: str | Path | None = None,
    on_rows: Callable[[int], object] | None = None,
    rewrite: Rewrite | None = None,
) -> Examples:
    """Read and tokenize files, folders, globs or Hub datasets, unless that is in the cache.

    `cache` defaults to `PACELINE_CACHE`, and then to the user's cache folder. `on_rows` is told now
    and then how many rows are done.
    """
    if train_on not in get_args(TrainOn):
        raise InputError(f"train_on must be one of {get_args(TrainOn)}, not {train_on!r}.")
    if not tokenizer.is_fast:
        raise InputError("The model needs a tokenizer.json, to place the loss mask.")
    files, columns = find_files(data), columns or {}
    root = Path(cache or os.environ.get("PACELINE_CACHE") or user_cache_path("paceline"), "tokens")
    outside = rewrite.key if rewrite else ""
    folder = root / _key(files, tokenizer, [columns, train_on, template_arguments or {}, outside])
    if (examples := _open(folder, files)) is not None:
        return examples

    notes: Counter[str] = Counter()
    samples = read_samples(files, columns, notes, rewrite)
    tokens = tokenize(samples, ChatTemplate(tokenizer, template_arguments), train_on, notes)
    try:
        root.mkdir(parents=True, exist_ok=True)
        # Only its owner can read a temporary folder, and it keeps that mode as it is moved.
        with tempfile.TemporaryDirectory(dir=root, prefix=".partial-") as partial:
            _write(Path(partial), tokens, notes, on_rows, outside)
            if _open(folder, files) is None:  # Another process may have been faster.
                shutil.rmtree(folder, ignore_errors=True)
                Path(partial).rename(folder)
    except OSError as error:
        if _open(folder, files) is None:
            raise InputError(
                f"Cannot write to the cache in {root}: {error.strerror}. "
                "Set PACELINE_CACHE to another folder."
            ) from error
    examples = _open(folder, files)
    assert examples is not None
    return examples


def _key(files: list[Path], tokenizer: Any, options: list[Any]) -> str:
    """Covers all that the tokens depend on, this package's own code included."""

    def digest(path: Path) -> str:
        if not path.is_file():
            raise InputError(f"{path} is not a regular file. Save the data to one first.")
        try:
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from error

    tokenizer("", verbose=False)  # Clears the padding and truncation of earlier calls.
    parts = [
        [(kind_of(path), digest(path)) for path in files],
        [tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template],
        [tokenizer.special_tokens_map, tokenizer.split_special_tokens],
        [version("transformers"), *map(digest, sorted(Path(__file__).parent.glob("*.py")))],
        options,
    ]
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]


def _write(
    folder: Path,
    rows: Iterable[Tokens],
    notes: Counter[str],
    on_rows: Callable[[int], object] | None,
    outside: str,
) -> None:
    count, digest = 0, hashlib.sha256(outside.encode())
    with ExitStack() as stack:
        files = [stack.enter_context((folder / name).open("wb")) for name in _FILES]
        for count, row in enumerate(rows, 1):
            sizes = np.array([len(row.ids), np.count_nonzero(row.mask[1:]), row.is_text], np.int64)
            parts = row.ids.astype(np.uint32).tobytes(), row.mask.tobytes(), sizes.tobytes()
            for file, part in zip(files, parts, strict=True):
                file.write(part)
                digest.update(part)
            if on_rows and not count % _ROWS_A_REPORT:
                on_rows(count)
    if not count:
        raise InputError("Every row of the data is empty.")
    if on_rows:
        on_rows(count)
    about = {"rows": count, "notes": notes, "digest": digest.hexdigest()}
    (folder / "about.json").write_text(json.dumps(about))


def _open(folder: Path, files: list[Path]) -> Examples | None:
    """None if the entry is missing or damaged."""
    try:
        about = json.loads((folder / "about.json").read_text())
        sizes = np.fromfile(folder / "sizes", np.int64).reshape(about["rows"], 3)
        lengths, scored, is_text = sizes.T.copy()
        total = (int(lengths.sum()),)
        tokens = np.memmap(folder / "tokens", np.uint32, "r", shape=total)
        mask = np.memmap(folder / "mask", np.bool_, "r", shape=total)
    except (OSError, ValueError):
        return None
    index = lengths.cumsum() - lengths, lengths, scored, is_text > 0
    return Examples(tokens, mask, *index, files, about["notes"], about["digest"])
