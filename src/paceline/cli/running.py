"""What surrounds every command."""

import gc
import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import cache
from importlib import import_module
from typing import TextIO

import typer

from paceline.cli.display import printable


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(printable(record.getMessage()), file=sys.stderr)


@cache
def _import_pipelines() -> None:
    """Collecting garbage among the libraries' many lasting objects would add a second."""
    gc.disable()
    import_module("paceline.pipelines")
    gc.freeze()
    gc.enable()


@contextmanager
def running() -> Iterator[TextIO]:
    """Yield stdout for results, keep libraries off it, and end a user's mistake in one message."""
    results, log, notices = sys.stdout, logging.getLogger("paceline"), _Notices(logging.WARNING)
    with redirect_stdout(sys.stderr), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # Libraries' notices to each other.
        # ModelOpt imports vLLM where it is installed, which lists the GPU kernels that it misses.
        logging.getLogger("vllm").setLevel(logging.ERROR)
        _import_pipelines()
        from transformers.utils.logging import disable_progress_bar

        from paceline.seqpack import InputError

        disable_progress_bar()
        log.addHandler(notices)
        try:
            yield results
        except InputError as error:
            print(f"Error: {printable(str(error))}", file=sys.stderr)
            raise typer.Exit(2) from None
        finally:
            log.removeHandler(notices)
