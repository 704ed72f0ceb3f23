"""Timing training steps and measuring their memory. It imports nothing of Paceline's."""

import json
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
Tick = Callable[[], object]  # Called before the first step, and after each.


def now() -> float:
    torch.get_device_module(DEVICE).synchronize()
    return time.perf_counter()


def step_memory(run: Callable[[Tick], None]) -> float:
    """The second step's peak in GB: all of it on a GPU, and what it allocates on a CPU."""
    profiler = torch.profiler.profile(profile_memory=True)
    if DEVICE.type == "cuda":
        peaks = []

        def note() -> None:
            peaks.append(torch.cuda.max_memory_allocated())
            torch.cuda.reset_peak_memory_stats()

        run(note)
        return peaks[2] / 1e9
    actions: Iterator[Tick] = iter([int, profiler.start, profiler.stop])
    run(lambda: next(actions, int)())
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(f"{folder}/trace.json")
        events = json.loads(Path(folder, "trace.json").read_text())["traceEvents"]
    return max(e["args"]["Total Allocated"] for e in events if e["name"] == "[memory]") / 1e9
