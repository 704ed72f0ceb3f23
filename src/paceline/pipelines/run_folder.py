"""The folder that `train` writes, and whether a run may go on in it."""

import hashlib
import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from paceline.pipelines.out_guard import holds_earlier_run, locked
from paceline.pipelines.output import MANIFEST
from paceline.quant import QUANTIZERS
from paceline.seqpack import InputError
from paceline.train import load_checkpoint

FORMAT_VERSION = 1
_MANIFEST, _LOCK, _STAGING = "run.json", ".paceline-lock", ".paceline-partial"
ANSWERS, FIRST_DRAFT = "answers.safetensors", "first-draft"
ONLINE = "online"  # the kind of any run that trains on its own answers
_SCRATCH = ".paceline-scratch"
_LOGS = ("checkpoint.safetensors", "metrics.jsonl", "tensorboard")
_EXPORTS = {
    "sft": ("model", "adapter", QUANTIZERS),
    "distill": ("model", QUANTIZERS),
    "diffusion": ("model", "adapter"),
    "draft": ("draft", "target", ANSWERS),
    ONLINE: (MANIFEST, "target", "draft", "adapter", "report.html", QUANTIZERS, FIRST_DRAFT),
}


def fingerprint(tensors: Iterable[Tensor]) -> str:
    """Tells sets of weights apart, from a sample of each."""
    digest = hashlib.sha256()
    for tensor in tensors:
        sample = tensor.detach().flatten()[:: tensor.numel() // 1024 + 1]
        digest.update(sample.bfloat16().float().numpy().tobytes())
    return digest.hexdigest()[:32]


@dataclass(frozen=True)
class RunFolder:
    path: Path
    kind: str

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoint.safetensors"

    def check(self, inputs: Iterable[str | Path]) -> None:
        """Refuse a place where the run would replace a user's files, or its own `inputs`."""
        holds_earlier_run(self.path, _MANIFEST, [_LOCK, _STAGING])
        for given in (Path(name).resolve() for name in inputs):
            if any(given.is_relative_to(self.path / own) for own in self._products()):
                raise InputError(
                    f"The run would replace its own input, {given}. Use another --out."
                )

    @contextmanager
    def claimed(self, identity: dict[str, Any], overwrite: bool) -> Iterator[None]:
        """Hold the folder for the run that `identity` describes. An earlier one must match.

        Stored answers outlive a new start, if `identity[ANSWERS]` says that they would be the same.
        """
        with locked(self.path, self.path / _LOCK):
            earlier = self._earlier()
            if earlier is not None and self.checkpoint.exists() and not overwrite:
                self._check_same(earlier, identity)
            elif earlier is not None and self._has_export() and not overwrite:
                raise InputError(
                    f"{self.path} holds a finished run, with no checkpoint to go on from. "
                    "Add --overwrite, or use another --out."
                )
            else:
                same = identity.get(ANSWERS) == (earlier or {}).get(ANSWERS, False)
                for name in self._products() - {ANSWERS if same else ""}:
                    _remove(self.path / name)
                with self.publishing() as staging:
                    manifest = {"format_version": FORMAT_VERSION, "identity": identity}
                    (staging / _MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
            yield

    @contextmanager
    def publishing(self) -> Iterator[Path]:
        """Yield a folder whose contents, once whole, replace their namesakes."""
        new, old = self.path / _STAGING / "new", self.path / _STAGING / "old"
        try:
            _remove(new.parent)
            for folder in (new, old):
                folder.mkdir(parents=True)
            yield new
            for made in list(new.iterdir()):
                if (self.path / made.name).is_dir():
                    (self.path / made.name).rename(old / made.name)
                made.replace(self.path / made.name)
        except (OSError, SafetensorError) as error:
            raise InputError(f"Cannot write to {self.path}: {error}") from error
        finally:
            shutil.rmtree(new.parent, ignore_errors=True)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """For files too large for the system's temporary folder. A killed run leaves it."""
        _remove(path := self.path / _SCRATCH)
        try:
            path.mkdir()
            yield path
        finally:
            shutil.rmtree(path, ignore_errors=True)

    def resume(self, model: nn.Module, optimizer: torch.optim.Optimizer, total: int) -> int:
        """Load the checkpoint if there is one, and return its step."""
        done = load_checkpoint(self.checkpoint, model, optimizer) if self.checkpoint.exists() else 0
        if done > total:
            raise InputError(f"{self.path} is at step {done}, past {total}. Use another --out.")
        return done

    def _products(self) -> set[str]:
        """What this run writes, and what an earlier one of another kind wrote."""
        earlier = (self._earlier() or {}).get("kind", self.kind)
        return {*_LOGS, *_EXPORTS[self.kind], *_EXPORTS.get(earlier, ())}

    def _has_export(self) -> bool:
        exports = self._products() & {"model", "draft", MANIFEST}
        return any((self.path / name).exists() for name in exports)

    def _earlier(self) -> dict[str, Any] | None:
        if not (self.path / _MANIFEST).exists():
            return None
        try:
            manifest = json.loads((self.path / _MANIFEST).read_bytes())
            version, identity = int(manifest["format_version"]), dict(manifest["identity"])
        except (OSError, KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"{self.path / _MANIFEST} is not from `paceline train`. Use another --out."
            ) from error
        if version > FORMAT_VERSION:
            raise InputError(f"{self.path} was written by a newer Paceline. Upgrade to open it.")
        return identity

    def _check_same(self, earlier: dict[str, Any], identity: dict[str, Any]) -> None:
        if changed := [k for k in earlier | identity if earlier.get(k) != identity.get(k)]:
            raise InputError(
                f"{self.path} holds a run that differs in {', '.join(changed)}. "
                "Add --overwrite to delete it, or use another --out."
            )


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
