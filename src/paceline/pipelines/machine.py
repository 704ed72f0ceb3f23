"""The device that a run uses, and what it can do."""

import copy
import os
import platform
import shutil
import sysconfig
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import nn
from transformers import PreTrainedModel

from paceline.seqpack import InputError
from paceline.specdecode import compute_dtype


def available_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def default_device() -> torch.device:
    """The device for the engine."""
    if torch.cuda.is_available() and not has_compiler():
        raise InputError(
            "The GPU kernels need g++ and Python's headers. Install g++ and python3-dev."
        )
    return available_device()


def on_device(model: PreTrainedModel, device: torch.device) -> PreTrainedModel:
    """A frozen copy of `model`, with its parameters in the dtype that the device computes in."""
    dtype = compute_dtype(device)
    # Buffers keep theirs: rotary frequencies stay float32, and quantized weights int8.
    moved = {id(buffer): buffer.to(device) for buffer in model.buffers()}
    moved |= {id(p): nn.Parameter(p.data.to(device, dtype), False) for p in model.parameters()}
    return copy.deepcopy(model, moved)


@contextmanager
def explaining_failures(if_diverged: str, if_out_of_memory: str) -> Iterator[None]:
    """End a run that cannot go on in one message, with that remedy."""
    try:
        yield
    except FloatingPointError as error:
        raise InputError(f"{error} {if_diverged}") from error
    except torch.OutOfMemoryError as error:
        raise InputError(f"The GPU ran out of memory. {if_out_of_memory}") from error


@contextmanager
def repeatable_on_a_cpu() -> Iterator[None]:
    """Otherwise threads add up the gradients from a token's experts in any order."""
    filling: Any = torch.utils.deterministic
    before = torch.are_deterministic_algorithms_enabled(), filling.fill_uninitialized_memory
    torch.use_deterministic_algorithms(before[0] or available_device().type == "cpu")
    filling.fill_uninitialized_memory = False  # It would only cost time.
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before[0])
        filling.fill_uninitialized_memory = before[1]


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    vectors = torch.backends.cpu.get_cpu_capability()
    return f"{platform.machine()} CPU ({vectors}), {torch.get_num_threads()} threads"


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    available = int(psutil.virtual_memory().available)
    with suppress(OSError, ValueError):  # No container limits this process.
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        available = min(available, limit - psutil.Process().memory_info().rss)
    return max(available, 1)


def has_compiler() -> bool:
    """Whether Inductor and Triton have the C++ compiler and Python headers that they build with."""
    default = "clang++" if platform.system() == "Darwin" else "g++"
    headers = Path(sysconfig.get_path("include"), "Python.h")
    return headers.exists() and shutil.which(os.environ.get("CXX", default)) is not None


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
