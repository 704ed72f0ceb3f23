"""A policy that trains under quantization: NeMo RL's quantized worker, for any torch model."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from paceline.quant.formats import FormatName, Scheme
from paceline.quant.layers import enabled_quantizers, switched_off, tensor_quantizers
from paceline.quant.quantizers import quantize, quantizer_stats
from paceline.quant.reference import Reference, own_state
from paceline.quant.state import FORMAT_VERSION, QUANTIZERS, restore_quantizers, save_quantizers
from paceline.quant.stream import Named, compressed_weights, folded_weights
from paceline.seqpack import InputError, PackedBatch

Storing = Callable[[Any, Path], object]  # gets the model and a folder


def _save_weights(model: nn.Module, folder: Path) -> None:
    tensors = {name: x.detach().contiguous() for name, x in own_state(model).items()}
    save_file(tensors, folder / "weights.safetensors")


def _load_weights(model: nn.Module, folder: Path) -> None:
    stored = load_file(folder / "weights.safetensors")
    for name, tensor in own_state(model).items():
        tensor.data.copy_(stored[name])


class QuantPolicyWorker:
    """Wraps a built model, and quantizes it in place unless that is done or `scheme` is None.

    `checkpoint` is a folder from `save_checkpoint`, to go on from. Otherwise `cache`, if given,
    keeps the calibration for the next run. `save` and `load` handle all but the quantizers. With
    `reference`, the weights as they are now stay on the host, for `use_reference_model`. With
    "trained", only those that need gradients do.
    """

    def __init__(
        self,
        model: nn.Module,
        scheme: Scheme | FormatName | None = "int8",
        calibration: Iterable[PackedBatch] = (),
        *,
        checkpoint: str | Path | None = None,
        cache: str | Path | None = None,
        save: Storing = _save_weights,
        load: Storing = _load_weights,
        reference: bool | Literal["trained"] = True,
    ) -> None:
        self.model, self._save, self._load = model, save, load
        kept = [n for n, x in own_state(model).items() if reference is True or x.requires_grad]
        self._reference = Reference(model, kept, "cpu") if reference else None
        if checkpoint is not None:
            self.load_checkpoint(checkpoint)
        elif scheme and not enabled_quantizers(model):
            scheme = Scheme(scheme) if isinstance(scheme, str) else scheme
            self._quantize(scheme, list(calibration), cache)

    def _quantize(
        self, scheme: Scheme, batches: Sequence[PackedBatch], cache: str | Path | None
    ) -> None:
        entry = None if cache is None else Path(cache, _key(self.model, scheme, batches))
        if entry and entry.exists():
            restore_quantizers(self.model, entry / QUANTIZERS)
            return
        quantize(self.model, scheme, batches)
        if entry:
            with _replacing(entry) as folder:
                save_quantizers(self.model, folder / QUANTIZERS)

    def load_checkpoint(self, folder: str | Path) -> None:
        """The quantizers come first, so that `load` finds a place for each of their tensors."""
        if not (path := _whole(Path(folder).resolve()) / QUANTIZERS).exists():
            raise InputError(f"{folder} has no {QUANTIZERS}. Name one from save_checkpoint.")
        restore_quantizers(self.model, path)
        self._load(self.model, path.parent)
        self.get_quantizer_stats()

    def save_checkpoint(self, folder: str | Path) -> None:
        """Replace `folder` only once the new one is whole."""
        self.get_quantizer_stats()
        folder = Path(folder).resolve()
        if folder.exists() and any(folder.iterdir()) and not (folder / QUANTIZERS).exists():
            raise InputError(f"{folder} holds files that are not a checkpoint. Name another.")
        with self.without_model_config(), _replacing(folder) as staging:
            self._save(self.model, staging)
            save_quantizers(self.model, staging / QUANTIZERS)

    def get_quantizer_stats(self) -> dict[str, int]:
        return quantizer_stats(self.model)

    def disable_quantization(self) -> AbstractContextManager[None]:
        return switched_off(tensor_quantizers(self.model).values())

    @contextmanager
    def use_reference_model(self) -> Iterator[None]:
        """The model as it was given, unquantized. `_extra_state` is left as it is."""
        if self._reference is None:
            raise InputError("The worker was made with reference=False.")
        with self.without_model_config(), self._reference.swapped_in():
            yield

    @contextmanager
    def without_model_config(self) -> Iterator[None]:
        """Megatron takes any module's `config` for a model's."""
        with ExitStack() as restoring:
            for attributes in (q.__dict__ for q in tensor_quantizers(self.model).values()):
                if "config" in attributes:
                    restoring.callback(attributes.update, config=attributes.pop("config"))
            yield

    @contextmanager
    def hide_tensor_quantizers(self) -> Iterator[None]:
        """`modules()` and its kin pass over the quantizers. The model still runs with them."""
        hidden = set(tensor_quantizers(self.model).values())
        with ExitStack() as restoring:
            for module in list(self.model.modules()):
                children, attributes = module._modules, vars(module)
                if own := {name: m for name, m in children.items() if m in hidden}:
                    restoring.callback(attributes.update, _modules=children)
                    attributes["_modules"] = _Hiding(children, own)
            yield

    def folded_weights(self) -> Named:
        return folded_weights(self.model)

    def compressed_weights(self) -> Named:
        return compressed_weights(self.model)


class _Hiding(dict[str, Any]):
    """A module's children, of which some can be looked up but are not listed."""

    def __init__(self, children: dict[str, Any], hidden: dict[str, Any]) -> None:
        super().__init__(children)
        self.hidden = hidden

    def items(self) -> Any:
        return [(name, child) for name, child in super().items() if name not in self.hidden]


def _key(model: nn.Module, scheme: Scheme, batches: Sequence[PackedBatch]) -> str:
    settings = FORMAT_VERSION, scheme, [batch.lengths for batch in batches]
    digest = hashlib.sha256(repr(settings).encode())
    for tensor in (*own_state(model).values(), *(batch.input_ids for batch in batches)):
        digest.update(f"{tensor.dtype}{tensor.shape}".encode())
        digest.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]


def _earlier(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.earlier")


def _whole(folder: Path) -> Path:
    """A kill between the two renames of `_replacing` leaves only the earlier one."""
    return folder if folder.exists() else _earlier(folder)


@contextmanager
def _replacing(folder: Path) -> Iterator[Path]:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent) as scratch:
        (new := Path(scratch, "new")).mkdir()
        yield new
        for path in filter(Path.is_file, new.rglob("*")):
            with path.open("rb") as file:
                os.fsync(file.fileno())
        if folder.exists():
            shutil.rmtree(_earlier(folder), ignore_errors=True)
            folder.rename(_earlier(folder))
        new.rename(folder)
        shutil.rmtree(_earlier(folder), ignore_errors=True)
