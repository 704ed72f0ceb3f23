"""Which files a path, a folder, a glob or a Hub name stands for."""

import glob
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

from paceline.seqpack.data.files import READERS, kind_of
from paceline.seqpack.errors import InputError

Data: TypeAlias = str | Path | Sequence[str | Path]

_HUB_NAME = re.compile(r"([\w][\w.-]*/[\w.-]+)(?::([\w.-]*))?(?::(\w+))?")
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|dataset_infos?|dataset_dict|state)\.|cache-\w+\.arrow", re.I
)
_TRAIN = re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.I)
_HELD_OUT = re.compile(r"(?<![a-z])(test|val|valid|validation|dev|eval)(?![a-z])", re.I)
_log = logging.getLogger(__name__)


def find_files(data: Data) -> list[Path]:
    """Each file once, in a fixed order."""
    names = [data] if isinstance(data, str | Path) else data
    try:
        files = {path.resolve(): path for name in names for path in _files_of(str(name))}
    except (OSError, RuntimeError) as error:
        raise InputError(f"Cannot read {', '.join(map(str, names))}: {error}") from error
    if not files:
        raise InputError("No data was named. Give a file, a folder, a glob or a Hub dataset.")
    return list(files.values())


def _files_of(name: str) -> list[Path]:
    path = Path(name).expanduser()
    if name and path.is_dir():
        return _without_held_out(path, _data_files(name, path, list(path.rglob("*"))))
    if name and path.exists():
        return [path]
    if name and (matches := glob.glob(str(path), recursive=True)):  # noqa: PTH207  # It may be absolute.
        return _data_files(name, None, list(map(Path, matches)))
    hub = _HUB_NAME.fullmatch(name)
    if hub and kind_of(path) not in READERS and not path.parent.exists():
        return _hub_files(*hub.groups())
    raise InputError(f"Cannot read {name}: No such file or directory.")


def _data_files(name: str, folder: Path | None, paths: list[Path]) -> list[Path]:
    def wanted(path: Path) -> bool:
        parts = path.relative_to(folder).parts if folder else [path.name]
        hidden = any(part.startswith((".", "~$", "__MACOSX")) for part in parts)
        return path.is_file() and not hidden and not _NOT_DATA.match(path.name)

    files = sorted(filter(wanted, paths))
    known = [path for path in files if kind_of(path) in READERS]
    if not known:
        raise InputError(f"{name} has no data files. These are read: {', '.join(READERS)}.")
    if others := [path for path in files if kind_of(path) not in READERS]:
        _log.warning(
            "Left out of %s as not data: %d files, such as %s", name, len(others), others[0]
        )
    return known


def _without_held_out(folder: Path, files: list[Path]) -> list[Path]:
    """A folder with a training split stands for the rest of it without its test splits."""
    names = {path: str(path.relative_to(folder)) for path in files}
    held = {p for p, name in names.items() if _HELD_OUT.search(name) and not _TRAIN.search(name)}
    if not held or not any(map(_TRAIN.search, names.values())):
        return files
    _log.warning("Left out of %s as test data: %d files, such as %s", folder, len(held), min(held))
    return [path for path in files if path not in held]


def _hub_files(name: str, subset: str | None, split: str | None) -> list[Path]:
    """The Arrow files that `datasets` keeps on disk."""
    import datasets

    try:
        dataset = datasets.load_dataset(name, subset or None, split=split or "train")
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        raise InputError(
            f"{name} is neither a file nor a Hub dataset that can be read from here. "
            f"Name a subset and a split as {name}:SUBSET:SPLIT. ({' '.join(str(error).split())})"
        ) from error
    return [Path(entry["filename"]) for entry in dataset.cache_files]
