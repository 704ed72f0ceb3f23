"""Starting `vllm serve`."""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

from paceline.seqpack import InputError
from paceline.specdecode.deployment import PRIVATE_ENVIRONMENT, Deployment
from paceline.specdecode.extraction import Extraction
from paceline.specdecode.transports import Transport
from paceline.specdecode.vllm_server import VllmServer

_STARTING_SECONDS, _STOPPING_SECONDS = 3600, 30
_PR_SET_PDEATHSIG = 1


def vllm_program() -> str:
    """Refuses a machine that cannot run it."""
    if missing := missing_for_vllm():
        raise InputError(" ".join(missing))
    return str(_installed())


def _installed() -> str | None:
    """The one beside this Python, or else the one on the PATH."""
    return shutil.which("vllm", path=Path(sys.executable).parent) or shutil.which("vllm")


def missing_for_vllm() -> list[str]:
    """What this machine lacks to serve, each with its remedy."""
    missing = []
    if not _installed():
        missing.append("vLLM is not installed. On Linux, install Paceline with its `vllm` extra.")
    on_cpu = os.environ.get("VLLM_TARGET_DEVICE") == "cpu"
    with suppress(PackageNotFoundError):
        on_cpu |= "cpu" in version("vllm")
    if not (on_cpu or torch.cuda.is_available()):
        missing.append(
            "No GPU is visible, and vLLM needs one. Check nvidia-smi and CUDA_VISIBLE_DEVICES, "
            "or give the container --gpus all. `paceline generate` runs without one."
        )
    return missing


def server_environment(refit: str | None) -> dict[str, str]:
    return PRIVATE_ENVIRONMENT | dict(os.environ) | refit_switches(refit)


def refit_switches(backend: str | None) -> dict[str, str]:
    """The routes that replace weights are open to any caller, so only a back end turns them on."""
    pickles = {"VLLM_ALLOW_INSECURE_SERIALIZATION": "1"} if backend == "ipc" else {}  # its handles
    return {"VLLM_SERVER_DEV_MODE": str(int(bool(backend))), **pickles}


def refit_flags(backend: str | None) -> list[str]:
    return ["--weight-transfer-config.backend", backend] if backend else []


@contextmanager
def launched(
    deployment: Deployment | Extraction,
    refit: tuple[str, Transport] | None = None,
    gpus: Sequence[int] = (),
) -> Iterator[VllmServer]:
    """A server of one's own, on a socket that only this user can reach.

    `refit` is vLLM's weight-transfer back end, and the transport that speaks to it.
    `gpus` confines it to those of the GPUs that this process sees.
    """
    extraction = deployment if isinstance(deployment, Extraction) else None
    served = deployment.served if isinstance(deployment, Extraction) else deployment
    backend, transport = refit or (None, None)
    program = vllm_program()
    served.check()
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+b") as log:
        socket = Path(folder, "socket")
        command = [program, *served.command[1:], *refit_flags(backend), f"--uds={socket}"]
        process = subprocess.Popen(
            command,
            stdout=log,
            stderr=log,
            env=server_environment(backend) | _confined(gpus),
            start_new_session=True,
            # It must not go on holding the GPU if this process is killed.
            preexec_fn=partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, signal.SIGTERM),
        )
        try:
            deadline, server = time.monotonic() + _STARTING_SECONDS, None
            while server is None:
                if process.poll() is not None or time.monotonic() > deadline:
                    raise InputError(f"vLLM did not start. {_cause(Path(log.name))}")
                time.sleep(0.25)
                with suppress(InputError):
                    server = VllmServer(f"unix:{socket}", transport, extraction)
            with server:
                yield server
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_STOPPING_SECONDS)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its workers too
            process.wait()


def _confined(gpus: Sequence[int]) -> dict[str, str]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [visible.split(",")[gpu] if visible else str(gpu) for gpu in gpus]
    return {"CUDA_VISIBLE_DEVICES": ",".join(names)} if gpus else {}


def _cause(log: Path) -> str:
    """The first error, since the last only says that the engine failed."""
    lines = log.read_text(errors="replace").splitlines()
    errors = [x for x in lines if ("Error: " in x or "error: " in x) and "WARNING" not in x]
    return "\n".join(errors[:1] or lines[-10:])
