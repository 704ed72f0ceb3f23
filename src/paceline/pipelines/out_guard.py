"""Keeping a command's --out from a user's other files, and from another run."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from paceline.seqpack import InputError


def holds_earlier_run(out: Path, manifest: str, scratch: Collection[str]) -> bool:
    """Whether `out` has `manifest`. Without it, anything there but `scratch` is refused."""
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. Give --out a new or empty folder.")
    if (out / manifest).exists():
        return True
    if others := {path.name for path in out.glob("*")} - {*scratch, "lost+found"}:
        raise InputError(
            f"{out} holds other files ({min(others)}). Give --out a new or empty folder."
        )
    return False


@contextmanager
def locked(out: Path, lock: Path) -> Iterator[None]:
    """Hold `lock`, a file somewhere in `out`, making the folders above it."""
    with ExitStack() as stack:
        try:
            lock.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(lock, blocking=False))
        except Timeout:
            raise InputError(f"Another run is writing to {out}. Use another --out.") from None
        except OSError as error:
            raise InputError(f"Cannot write to {out}: {error.strerror}.") from error
        yield
