"""`paceline serve`."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from typing import NoReturn

from paceline.pipelines.output import LOOPBACK, Optimized
from paceline.seqpack import InputError
from paceline.specdecode.launching import refit_flags, server_environment, vllm_program


def serve_command(
    folder: str | Path,
    flags: Sequence[str] = (),
    *,
    host: str = LOOPBACK,
    allow_refit: str | None = None,
) -> list[str]:
    """The `vllm serve` line for the result in `folder`, once its files have been checked."""
    if allow_refit and not _is_loopback(host):
        raise InputError(
            f"--allow-refit lets any caller replace the weights, so it cannot be served on {host}. "
            f"Use {LOOPBACK}."
        )
    result = Optimized.open(Path(folder).resolve())
    result.check()
    return result.command([*flags, *refit_flags(allow_refit)], host)


def serve(
    folder: str | Path,
    flags: Sequence[str] = (),
    *,
    host: str = LOOPBACK,
    allow_refit: str | None = None,
) -> NoReturn:
    """Replace this process with vLLM's server. `allow_refit` names a weight-transfer back end."""
    command = serve_command(folder, flags, host=host, allow_refit=allow_refit)
    program = vllm_program()
    sys.stdout.flush()
    os.execve(program, [program, *command[1:]], server_environment(allow_refit))


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host == "localhost"
