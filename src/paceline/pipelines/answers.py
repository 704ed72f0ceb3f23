"""A draft's training data: what is held out, how it is packed, and its file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from paceline.seqpack import Example, Examples, InputError, plan

FORMAT_VERSION = 1
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.03, 64
_FEATURES = ("taps", "final")


@dataclass(frozen=True)
class Answers:
    """An example with no features has its states computed each time that it is trained on."""

    train: Sequence[Example] | Examples
    held_out: Sequence[Example] | Examples
    prompts_ran_out: bool = True

    @classmethod
    def split(cls, examples: Sequence[Example], prompts_ran_out: bool) -> "Answers":
        """Hold out the first answers to some prompts, and train on no other answer to those."""
        prompts = [example.input_ids[~example.loss_mask].numpy().tobytes() for example in examples]
        distinct = list(dict.fromkeys(prompts))
        count = min(int(len(distinct) * _HELD_OUT_SHARE) + 1, _MOST_HELD_OUT, len(distinct) - 1)
        # Evenly spaced, since short answers finish first.
        held = {distinct[(2 * i + 1) * len(distinct) // (2 * count)] for i in range(count)}
        train = [x for x, prompt in zip(examples, prompts, strict=True) if prompt not in held]
        return cls(train, [examples[i] for i in sorted(map(prompts.index, held))], prompts_ran_out)

    @cached_property
    def _sizes(self) -> Any:
        """Each training example's tokens, scored tokens and bytes of states."""
        return np.array(
            [
                (len(x), int(x.loss_mask.sum()), sum(f.nbytes for f in x.features.values()))
                for x in self.train
            ]
        ).T

    @property
    def tokens(self) -> int:
        return int(self._sizes[1].sum())

    @property
    def stored_bytes(self) -> int:
        return int(self._sizes[2].sum())

    @property
    def all_stored(self) -> bool:
        return bool(self._sizes[2].all()) and all(x.features for x in self.held_out)

    def rows(self, capacity: int, seed: int) -> Iterator[list[int]]:
        """One pass, in a random order. A row's examples all have states, or none has."""
        lengths, stored = self._sizes[0], self._sizes[2] > 0
        rows = [
            group[members].tolist()
            for group in (np.flatnonzero(stored), np.flatnonzero(~stored))
            if len(group)
            for members in plan(lengths[group], max(capacity, int(lengths.max())), seed=seed).bins()
        ]
        return (rows[i] for i in np.random.default_rng(seed).permutation(len(rows)))

    def save(self, path: Path) -> None:
        tensors = {
            f"{part}/{index}/{name}": tensor
            for part, examples in (("train", self.train), ("held_out", self.held_out))
            for index, x in enumerate(examples)
            for name, tensor in {"ids": x.input_ids, "mask": x.loss_mask, **x.features}.items()
        }
        counts = {"train": len(self.train), "held_out": len(self.held_out)}
        counts["format_version"] = FORMAT_VERSION
        save_file(tensors, path, {k: str(v) for k, v in counts.items()})

    @classmethod
    def load(cls, path: Path) -> "Answers":
        """The file is mapped, not read."""
        try:
            with safe_open(path, "pt") as file:
                counts, names = file.metadata(), set(file.keys())
                if int(counts["format_version"]) > FORMAT_VERSION:
                    raise InputError(f"{path} was written by a newer Paceline. Upgrade to open it.")

                def example(key: str) -> Example:
                    ids, mask = file.get_tensor(f"{key}/ids"), file.get_tensor(f"{key}/mask")
                    kept = _FEATURES if f"{key}/taps" in names else ()
                    return Example(ids, mask, {f: file.get_tensor(f"{key}/{f}") for f in kept})

                train, held_out = (
                    [example(f"{part}/{index}") for index in range(int(counts[part]))]
                    for part in ("train", "held_out")
                )
        except (OSError, SafetensorError, KeyError, TypeError) as error:
            raise InputError(
                f"{path} is damaged ({error}). Start again with --overwrite."
            ) from error
        return cls(train, held_out)
