"""A draft's training data: the target's own answers, with its states."""

import time
from collections.abc import Iterator
from statistics import mean

import torch

from paceline.draft import default_taps
from paceline.pipelines.budget import Costs
from paceline.pipelines.machine import free_bytes
from paceline.pipelines.progress import Progress
from paceline.seqpack import Example, InputError
from paceline.specdecode import Completion, Decoding, EmbeddedEngine

# The first round is greedy. If prompts run out before time does, sampling gives new answers.
_ROUND_TEMPERATURES = (0.0, 0.7, 0.7, 0.7)
_ANSWER_TOKENS = {"cpu": 160, "cuda": 512}
_LARGEST_BATCH = {"cpu": 48, "cuda": 256}
_HOST_MEMORY_SHARE = 0.25  # for the states
_DEVICE_MEMORY_SHARE = {"cpu": 0.15, "cuda": 0.6}  # for the cache


def answer(
    engine: EmbeddedEngine,
    prompts: list[list[int]],
    seconds: float,
    costs: Costs,
    progress: Progress,
) -> list[Example]:
    """Answer until the time, the prompts or the memory for states runs out."""
    started, room = time.monotonic(), free_bytes(torch.device("cpu")) * _HOST_MEMORY_SHARE
    examples: list[Example] = []
    unfinished: dict[int, Completion] = {}
    stored = written = 0
    for completion in _rounds(engine, prompts, seconds, room, costs):
        unfinished[completion.index] = completion
        if completion.done:
            examples.append(unfinished.pop(completion.index).as_example(torch.bfloat16))
            stored += sum(states.nbytes for states in examples[-1].features.values())
            written += len(completion.token_ids)
        done = max((time.monotonic() - started) / seconds, stored / room)
        progress("Answering", min(done, 1), f"{len(examples):,} answers, {written:,} tokens")
        if done >= 1 and len(completion.token_ids) > 1:
            break
    examples += [completion.as_example(torch.bfloat16) for completion in unfinished.values()]
    if examples := [example for example in examples if example.loss_mask.any()]:
        return examples
    raise InputError(
        "The model ends every answer at once. Check its chat template and stop tokens."
    )


def _rounds(
    engine: EmbeddedEngine, prompts: list[list[int]], seconds: float, room: float, costs: Costs
) -> Iterator[Completion]:
    target, device = engine.target, engine.target.device
    taps, new_tokens = default_taps(target.config.num_hidden_layers), _ANSWER_TOKENS[device.type]
    length = mean(map(len, prompts)) + new_tokens
    cache = engine.cache_bytes(max(map(len, prompts)) + new_tokens)
    states = length * (len(taps) + 1) * target.config.hidden_size * target.dtype.itemsize
    limits = (
        free_bytes(device) * _DEVICE_MEMORY_SHARE[device.type] / cache,
        room / 2 / states,  # Unfinished answers hold states too, and are copied at the end.
        seconds / costs.batched_token / length,
        _LARGEST_BATCH[device.type],
    )
    batch_size = max(int(min(limits)), 1)
    for seed, temperature in enumerate(_ROUND_TEMPERATURES):
        decoding = Decoding(new_tokens, temperature, 0, batch_size, seed, keep_states=taps)
        yield from engine.stream(prompts, decoding)
