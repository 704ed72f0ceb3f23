"""The folder that `optimize` writes: building it safely, and opening it again."""

import json
import logging
import shlex
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from transformers import PreTrainedTokenizerBase

from paceline.draft import load_draft
from paceline.pipelines.out_guard import holds_earlier_run, locked
from paceline.pipelines.source import load_tokenizer
from paceline.quant import load_quantized
from paceline.seqpack import InputError
from paceline.specdecode import EmbeddedEngine

FORMAT_VERSION = 1
_MANIFEST = "paceline.json"
_STAGING = ".paceline-partial"
_log = logging.getLogger(__name__)


def check_output(out: Path, overwrite: bool) -> None:
    """Refuse a place where a result would replace something that the user did not give up."""
    if holds_earlier_run(out, _MANIFEST, [_STAGING]) and not overwrite:
        raise InputError(f"{out} holds an earlier result. Add --overwrite, or use another --out.")


@contextmanager
def staged(out: Path, overwrite: bool) -> Iterator[Path]:
    """Yield a folder whose contents move into `out` on success.

    A failure leaves the rest of `out` as it was. It deletes the folder, unless that has a manifest.
    """
    staging, created = out / _STAGING, not out.exists()
    new, old = staging / "new", staging / "old"

    def clean_up() -> None:
        if (new / _MANIFEST).exists():
            _log.warning("The target and draft are kept in %s, until the next run there.", new)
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
        names = sorted((p.name for p in new.iterdir()), key=lambda name: name == _MANIFEST)
        for name in reversed(names):
            with suppress(FileNotFoundError):
                (out / name).rename(old / name)
        for name in names:
            (new / name).rename(out / name)


@dataclass(frozen=True)
class Optimized:
    folder: Path
    model: str  # the original
    speculative_tokens: int = 0  # 0 where the draft does not pay

    @classmethod
    def open(cls, folder: str | Path) -> "Optimized":
        try:
            manifest = json.loads(Path(folder, _MANIFEST).read_bytes())
            if manifest["format_version"] > FORMAT_VERSION:
                raise InputError(f"{folder} was written by a newer Paceline. Upgrade to open it.")
            return cls(Path(folder), manifest["model"], manifest["speculative_tokens"])
        except (OSError, KeyError, json.JSONDecodeError) as error:
            raise InputError(
                f"{folder} has no readable {_MANIFEST}. Name a folder that `optimize` wrote."
            ) from error

    def write_manifest(self) -> None:
        manifest = {
            "format_version": FORMAT_VERSION,
            "model": self.model,
            "speculative_tokens": self.speculative_tokens,
        }
        (self.folder / _MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")

    @property
    def target(self) -> Path:
        return self.folder / "target"

    @property
    def draft(self) -> Path:
        return self.folder / "draft"

    @property
    def serve_command(self) -> str:
        words = ["vllm", "serve", str(self.target)]
        if count := self.speculative_tokens:
            config = {"method": "eagle3", "model": str(self.draft), "num_speculative_tokens": count}
            words += ["--speculative-config", json.dumps(config)]
        return shlex.join(words)

    def load_tokenizer(self) -> PreTrainedTokenizerBase:
        with self._reading():
            return load_tokenizer(self.target)

    def load_engine(self, device: torch.device, *, draft: bool, compiled: bool) -> EmbeddedEngine:
        with self._reading():
            target = load_quantized(self.target)
            draft_model = load_draft(self.draft) if draft else None
        engine = EmbeddedEngine(target, draft_model, device=device, compiled=compiled)
        if (end := self.load_tokenizer().eos_token_id) is not None:
            engine.stop_tokens |= {end}  # as in vLLM
        return engine

    @contextmanager
    def _reading(self) -> Iterator[None]:
        if not (self.target / "config.json").is_file():  # transformers would ask the Hub for it.
            raise InputError(f"{self.target} is missing. Run `paceline optimize` again.")
        try:
            yield
        except (OSError, SafetensorError, json.JSONDecodeError) as error:
            raise InputError(f"{self.folder} is damaged: {error}") from error
