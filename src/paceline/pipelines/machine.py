"""The device that a run uses, and what it can do."""

import os
import platform
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass

import psutil
import torch

from paceline.specdecode import compute_dtype


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    vectors = torch.backends.cpu.get_cpu_capability()
    return f"{platform.machine()} CPU ({vectors}), {torch.get_num_threads()} threads"


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    return int(psutil.virtual_memory().available)


def has_compiler() -> bool:
    """Whether the C++ compiler that Inductor calls is installed."""
    default = "clang++" if platform.system() == "Darwin" else "g++"
    return shutil.which(os.environ.get("CXX", default)) is not None


@dataclass(frozen=True)
class Throughput:
    flops: float
    bytes_per_second: float

    @classmethod
    def measure(cls, device: torch.device) -> "Throughput":
        """Takes a fraction of a second."""

        def fastest(work: Callable[[], torch.Tensor]) -> float:
            times = []
            for _ in range(4):
                started = time.perf_counter()
                work().item()
                times.append(time.perf_counter() - started)
            return min(times)

        size, numbers = (8192, 2**28) if device.type == "cuda" else (1024, 2**25)
        square = torch.ones(size, size, device=device, dtype=compute_dtype(device))
        block = torch.ones(numbers, device=device)
        return cls(
            2 * size**3 / fastest(lambda: (square @ square)[0, 0]),
            block.nbytes / fastest(block.sum),
        )
