"""The rows of a file, streamed, each with the words that name its place."""

import csv
import io
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa

from paceline.seqpack.data.json_rows import json_rows
from paceline.seqpack.data.limits import MOST_CHARACTERS, too_large
from paceline.seqpack.data.messages import has_roles
from paceline.seqpack.errors import InputError

Rows = Iterator[tuple[str, Any]]
_COMPRESSED = (".gz", ".bz2", ".zst", ".lz4")
_BATCH_ROWS = 64


def kind_of(path: Path) -> str:
    """The suffix that tells the format, under any compression's."""
    return (path.with_suffix("") if path.suffix in _COMPRESSED else path).suffix.lower()


def read_file(path: Path) -> Rows:
    if kind_of(path) not in READERS:
        raise InputError(f"{path} is of no known type. These are read: {', '.join(READERS)}.")
    origin = None
    try:
        for origin, row in READERS[kind_of(path)](path):
            yield origin, row
    except UnicodeError as error:
        near = error.object[max(error.start - 20, 0) : error.end + 20]  # type: ignore[attr-defined]
        raise InputError(f"{path} is not UTF-8 text, near {near!r}. Save it as UTF-8.") from error
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"Cannot read {f'past {origin}' if origin else path}: {error}") from error
    if origin is None:
        raise InputError(f"{path} is empty. It needs one sample a row.")


@contextmanager
def _text(path: Path) -> Iterator[TextIO]:
    with io.BufferedReader(pa.input_stream(path)) as raw:
        yield io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4]))


def _lines(text: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(partial(text.readline, MOST_CHARACTERS + 1), ""), 1):
        if len(line) > MOST_CHARACTERS:
            raise too_large(f"{path}, line {number}")
        yield line


def _json(path: Path) -> Rows:
    with _text(path) as text:
        yield from json_rows(text, str(path))


def _plain(path: Path) -> Rows:
    with _text(path) as text:
        for number, line in enumerate(_lines(text, path), 1):
            if line.strip():
                yield f"{path}, line {number}", {"text": line.rstrip()}


def _csv(path: Path) -> Rows:
    """Rows are numbered as a spreadsheet shows them."""
    csv.field_size_limit(max(csv.field_size_limit(), MOST_CHARACTERS))
    with _text(path) as text:
        lines = _lines(text, path)
        first = next(((n, line) for n, line in enumerate(lines) if line.strip()), (0, ""))
        number, line = first
        if line.lower().startswith("sep=") and len(line) > 4:  # Excel's way to name it.
            delimiter, line = line[4], "\n"
        else:
            delimiter = max(",;\t|", key=line.count)
        header: list[str] = []
        try:
            for cells in csv.reader(
                chain([line], lines), delimiter=delimiter, strict=True, skipinitialspace=True
            ):
                number += 1
                if header and any(map(str.strip, cells)):
                    origin = f"{path}, row {number}"
                    yield origin, _named_cells(header, cells, delimiter, origin)
                elif any(map(str.strip, cells)):
                    header = cells
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_large(f"{path}, row {number + 1}") from error
            raise InputError(
                f"{path}, row {number + 1}: not valid CSV ({error}). Check its quotes."
            ) from error


def _named_cells(
    header: list[str], cells: list[str], delimiter: str, origin: str
) -> dict[str, Any]:
    row = {name: cell for name, cell in zip(header, cells, strict=False) if name.strip()}
    if len(row) < sum(bool(name.strip()) for name in header) or any(cells[len(header) :]):
        raise InputError(
            f"{origin} has {len(cells)} cells, which do not fit the header {header}. The first "
            f"row must name each column once, and a cell that holds {delimiter!r} needs quotes."
        )
    return {name: _messages_or_text(cell) for name, cell in row.items()}


def _messages_or_text(cell: str) -> Any:
    with suppress(ValueError, RecursionError):
        if cell.startswith("[") and has_roles(messages := json.loads(cell)):
            return messages
    return cell


def _parquet(path: Path) -> Rows:
    import pyarrow.parquet as pq

    with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        yield from _records(file.iter_batches(_BATCH_ROWS, use_threads=False), path)


def _arrow(path: Path) -> Rows:
    with pa.OSFile(str(path)) as file:
        yield from _records(pa.ipc.open_stream(file), path)


def _records(batches: Iterator[Any], path: Path) -> Rows:
    number = 0
    for batch in batches:
        for start in range(0, len(batch), _BATCH_ROWS):
            for row in batch.slice(start, _BATCH_ROWS).to_pylist():
                number += 1
                origin = f"{path}, row {number}"
                if batch.nbytes > MOST_CHARACTERS and _characters(row) > MOST_CHARACTERS:
                    raise too_large(origin)
                yield origin, {name: _without_nulls(value) for name, value in row.items()}


def _characters(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 1


def _without_nulls(value: Any) -> Any:
    """Arrow gives every object in a column all the keys that any of them has."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return list(map(_without_nulls, value))
    return value


READERS: dict[str, Callable[[Path], Rows]] = {
    ".json": _json,
    ".jsonl": _json,
    ".ndjson": _json,
    ".parquet": _parquet,
    ".arrow": _arrow,
    ".csv": _csv,
    ".tsv": _csv,
    ".txt": _plain,
}
