"""Timing several ways to generate, turn about, on the same prompts."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace

import torch
from transformers import GenerationConfig, PreTrainedModel

from paceline.pipelines.progress import Progress
from paceline.specdecode import Completion, Decoding

Generate = Callable[[Sequence[list[int]], Decoding], list[Completion]]


@dataclass
class Timing:
    decoding: Decoding
    seconds: list[float] = field(default_factory=list)  # for each batch
    completions: list[Completion] = field(default_factory=list)

    def tokens_per_second(self, batches: int | None = None) -> float:
        """New tokens over the whole time, prompts included, in the first `batches` or in all."""
        seconds = self.seconds[:batches]
        completions = self.completions[: len(seconds) * self.decoding.batch_size]
        return sum(len(completion.token_ids) for completion in completions) / sum(seconds)


def race(
    contenders: Sequence[tuple[Generate, Timing]],
    prompts: Sequence[list[int]],
    seconds: float,
    stage: str,
    progress: Progress,
) -> None:
    """Give each contender each batch, so that a drift in the machine's speed reaches all alike.

    Runs at least one batch, and no further one that would end after `seconds`.
    """
    started, size = time.monotonic(), contenders[0][1].decoding.batch_size
    progress(stage, 0)
    for generate, timing in contenders:  # Kernels load on first use.
        generate([prompts[0][:8]], replace(timing.decoding, max_new_tokens=2))
    longest = 0.0
    for first in range(0, len(prompts), size):
        batch, batch_started = prompts[first : first + size], time.monotonic()
        for generate, timing in contenders:
            began = time.perf_counter()
            timing.completions += generate(batch, timing.decoding)
            timing.seconds.append(time.perf_counter() - began)
        elapsed = time.monotonic() - started
        longest = max(longest, time.monotonic() - batch_started)
        progress(stage, min(max((first + size) / len(prompts), elapsed / seconds), 1))
        if elapsed + longest > seconds:
            break


def transformers_generate(model: PreTrainedModel, stop_tokens: Collection[int]) -> Generate:
    """`model.generate`, with none of the checkpoint's own sampling settings or penalties."""
    model.generation_config = GenerationConfig(eos_token_id=[*stop_tokens] or None, pad_token_id=0)

    def generate(prompts: Sequence[list[int]], decoding: Decoding) -> list[Completion]:
        width = max(map(len, prompts))
        padded = [[-1] * (width - len(prompt)) + prompt for prompt in prompts]
        tokens = torch.tensor(padded, device=model.device)
        sampling = {"do_sample": True, "temperature": decoding.temperature, "top_k": 0}
        rows = model.generate(  # type: ignore[operator]
            tokens.clamp(min=0),
            attention_mask=tokens >= 0,
            max_new_tokens=decoding.max_new_tokens,
            **(sampling if decoding.temperature else {}),
        )
        completions = []
        for index, row in enumerate(rows[:, width:].tolist()):
            end = next((i + 1 for i, token in enumerate(row) if token in stop_tokens), None)
            completions.append(Completion(index, prompts[index], row[:end], done=True))
        return completions

    return generate
