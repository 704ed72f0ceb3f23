"""Time and peak memory of `paceline pack` as a file grows, from an empty cache and a warm one.

python benchmarks/reading.py ROWS.jsonl [--copies 1 10 100]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet


def write(lines: list[str], copies: int, path: Path) -> None:
    if path.suffix == ".jsonl":
        path.write_text("\n".join(lines * copies))
    elif path.suffix == ".json":
        path.write_text(f"[{','.join(lines * copies)}]")
    else:
        table = pa.concat_tables([pa.Table.from_pylist(list(map(json.loads, lines)))] * copies)
        (pa.csv.write_csv if path.suffix == ".csv" else pa.parquet.write_table)(table, path)


def pack(path: Path, model: str) -> tuple[float, float]:
    command = [sys.executable, "-m", "paceline.cli", "pack", str(path), "--model", model, "--json"]
    started, environment = time.monotonic(), os.environ | {"PACELINE_CACHE": str(path.parent)}
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, env=environment)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("pack failed.")
    return time.monotonic() - started, usage.ru_maxrss / 1e6


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path)
    parser.add_argument("--copies", type=int, nargs="+", default=[1, 10])
    parser.add_argument("--kinds", nargs="+", default=["jsonl", "json", "csv", "parquet"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    given = parser.parse_args()
    lines = given.rows.read_text().strip().split("\n")
    for kind in given.kinds:
        for copies in given.copies:
            with tempfile.TemporaryDirectory() as folder:
                write(lines, copies, path := Path(folder, f"rows.{kind}"))
                (cold, peak), (warm, _) = pack(path, given.model), pack(path, given.model)
            print(
                f"{kind}, {len(lines) * copies:,}: {cold:.1f} s, {peak:.2f} GB, then {warm:.1f} s"
            )
