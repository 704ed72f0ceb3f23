"""The folder that `optimize`, `quantize` or `draft` writes: building it, and opening it again."""

import json
import logging
import shlex
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from paceline.draft import load_draft, point_draft_at
from paceline.pipelines.out_guard import holds_earlier_run, locked
from paceline.pipelines.source import Source
from paceline.seqpack import InputError
from paceline.specdecode import Deployment, EmbeddedEngine

FORMAT_VERSION = 1
MODELOPT_TARGET = "target-modelopt"
LOOPBACK = "127.0.0.1"
MANIFEST = "paceline.json"
_STAGING = ".paceline-partial"
_OF_A_TARGET = ("draft", "report.json", "quantization.json", MODELOPT_TARGET)
_log = logging.getLogger(__name__)


def check_output(out: Path, overwrite: bool, inputs: Iterable[str | Path] = ()) -> None:
    """Refuse a place where a result would replace something that the user did not give up."""
    for given in (Path(name).resolve() for name in inputs):
        if given.is_relative_to(out / _STAGING):
            raise InputError(f"The run would delete its own input, {given}. Use another --out.")
    if holds_earlier_run(out, MANIFEST, [_STAGING]) and not overwrite:
        raise InputError(f"{out} holds an earlier result. Add --overwrite, or use another --out.")


@contextmanager
def staged(out: Path, overwrite: bool) -> Iterator[Path]:
    """Yield a folder whose contents move into `out` on success.

    A failure leaves the rest of `out` as it was. It deletes the folder, unless that has a manifest.
    """
    staging, created = out / _STAGING, not out.exists()
    new, old = staging / "new", staging / "old"

    def clean_up() -> None:
        if (new / MANIFEST).exists():
            _log.warning("The work so far is kept in %s, until the next run there.", new)
            return
        shutil.rmtree(staging, ignore_errors=True)
        if created:
            with suppress(OSError):  # It holds the result.
                out.rmdir()

    with locked(out, staging / "lock"), ExitStack() as stack:
        stack.callback(clean_up)
        check_output(out, overwrite)
        for folder in (new, old):
            shutil.rmtree(folder, ignore_errors=True)  # A killed run leaves them.
            folder.mkdir()
        yield new
        # The manifest marks a whole result, so it is the first to go and the last to come.
        names = sorted((p.name for p in new.iterdir()), key=lambda name: name == MANIFEST)
        outdated = ["report.html", *(_OF_A_TARGET if "target" in names else ())]
        for name in dict.fromkeys([*reversed(names), *outdated]):
            with suppress(FileNotFoundError):
                (out / name).rename(old / name)
        for name in names:
            (new / name).rename(out / name)


@dataclass(frozen=True)
class Optimized:
    folder: Path
    model: str  # the original
    speculative_tokens: int = 0  # 0 where the draft does not pay
    method: str = "eagle3"  # A trained draft's, or "ngram".
    template_arguments: Mapping[str, Any] = field(default_factory=dict)
    elsewhere: str | None = None  # the target, where the folder holds only a draft
    lengths_by_batch: Sequence[Sequence[int]] = ()  # (fewest sequences, most sequences, guesses)

    @classmethod
    def open(cls, folder: str | Path) -> "Optimized":
        try:
            manifest = json.loads(Path(folder, MANIFEST).read_bytes())
            if manifest.pop("format_version") > FORMAT_VERSION:
                raise InputError(f"{folder} was written by a newer Paceline. Upgrade to open it.")
            return cls(Path(folder), **manifest)
        except (
            OSError,
            KeyError,
            TypeError,
            AttributeError,
            UnicodeError,
            json.JSONDecodeError,
        ) as error:
            raise InputError(
                f"{folder} has no readable {MANIFEST}. "
                "Name a folder that `optimize`, `quantize` or `draft` wrote."
            ) from error

    def write_manifest(self) -> None:
        manifest = {"format_version": FORMAT_VERSION} | asdict(self)
        del manifest["folder"]
        (self.folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")

    def seal(self, built: "Optimized") -> None:
        """Make `built`, in its staging folder, ready to become this result."""
        if self.deployment.draft:
            point_draft_at(built.draft, self.target, max(self.deployment.most_guesses, 1))
        replace(self, folder=built.folder).write_manifest()

    @property
    def target(self) -> Path:
        return Path(self.elsewhere) if self.elsewhere else self.folder / "target"

    @property
    def draft(self) -> Path:
        return self.folder / "draft"

    @property
    def deployment(self) -> Deployment:
        template = dict(self.template_arguments)
        return Deployment(
            str(self.target),
            None if self.method == "ngram" else str(self.draft),
            self.speculative_tokens,
            self.method,
            self.lengths_by_batch,
            {"default_chat_template_kwargs": template} if template else {},
        )

    def guessing(self, count: int) -> "Optimized":
        """The same, with at most `count` guesses a pass."""
        if count == self.deployment.most_guesses:
            return self
        return replace(self, speculative_tokens=count, lengths_by_batch=())

    def check(self) -> None:
        """Refuse missing or damaged files, and a pair that does not match."""
        replace(self.deployment, target=self.source.name).check()

    def command(self, flags: Sequence[str] = (), host: str = LOOPBACK) -> list[str]:
        """vLLM would listen on every address. The host comes last, where no flag undoes it."""
        return [*self.deployment.command, *flags, "--host", host]

    @property
    def serve_command(self) -> str:
        return shlex.join(self.command())

    @cached_property
    def source(self) -> Source:
        """The target."""
        if not (self.elsewhere or self.target.exists()):  # transformers would ask the Hub for it.
            raise InputError(f"{self.target} is missing. Run `paceline optimize` again.")
        return replace(Source.open(self.target), template_arguments=self.template_arguments)

    def load_engine(self, device: torch.device, *, draft: bool, compiled: bool) -> EmbeddedEngine:
        target = self.source.load_served()
        proposer: Any = None
        if draft:
            proposer = load_draft(self.draft, target) if self.deployment.draft else "ngram"
        return self.source.engine(target, proposer, device, compiled)
