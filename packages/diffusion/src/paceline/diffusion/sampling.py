"""Answering prompts with transformers' sampler."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

# Takes the first answer's finished tokens, and the best guess so far at its next canvas.
Watcher: TypeAlias = Callable[[list[int], list[int]], object]


def sample(
    model: Any,
    prompts: Sequence[Sequence[int]],
    *,
    stop_tokens: Collection[int],
    max_new_tokens: int = 256,
    watch: Watcher | None = None,
) -> list[list[int]]:
    """Each prompt's answer, with its stop token if one came. It draws from torch's generator.

    The schedule is the model's `generation_config`. `watch` is called after each denoising step.
    """

    def padded(rows: list[Tensor]) -> Tensor:
        return pad_sequence(rows, batch_first=True, padding_side="left").to(model.device)

    def cut(tokens: list[int]) -> list[int]:
        ends = (place + 1 for place, token in enumerate(tokens) if token in stop_tokens)
        return tokens[: min(next(ends, len(tokens)), max_new_tokens)]

    rows = [torch.tensor(prompt) for prompt in prompts]
    ids = padded(rows)
    sequences = model.generate(
        ids,
        attention_mask=padded([torch.ones_like(row) for row in rows]),
        max_new_tokens=max_new_tokens,
        max_length=None,
        eos_token_id=sorted(stop_tokens) or None,
        return_dict_in_generate=False,
        streamer=watch and _Streamer(watch, cut),
    )
    return [cut(answer) for answer in sequences[:, ids.shape[1] :].tolist()]


@dataclass
class _Streamer:
    """transformers puts the prompts first, and then each finished canvas."""

    watch: Watcher
    cut: Callable[[list[int]], list[int]]
    pieces: list[list[int]] = field(default_factory=list)

    def put(self, value: Tensor) -> None:
        self.pieces.append(value[0].tolist())

    def put_draft(self, value: Tensor) -> None:
        finished = [token for canvas in self.pieces[1:] for token in canvas]
        shown = self.cut(finished + value[0].tolist())
        self.watch(shown[: len(finished)], shown[len(finished) :])

    def end(self) -> None:
        """The answers are returned."""
