"""Having the target write a draft's training data, and keeping its states as it goes."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import mean

import torch

from paceline.pipelines.answers import Answers
from paceline.pipelines.machine import available_device, free_bytes
from paceline.pipelines.progress import Progress
from paceline.seqpack import Example, InputError
from paceline.specdecode import Completion, Decoding, EmbeddedEngine, Engine

_SAMPLING_TEMPERATURE = 0.7
_ANSWER_TOKENS = {"cpu": 160, "cuda": 512}
_LARGEST_BATCH = {"cpu": 48, "cuda": 256}
_HOST_MEMORY_SHARE = 0.25  # for stored states by default, and again for unfinished answers'
_DEVICE_MEMORY_SHARE = {"cpu": 0.15, "cuda": 0.6}  # for the cache


@dataclass(frozen=True)
class Answering:
    """The first round over the prompts is greedy. Later ones sample, for new answers."""

    taps: tuple[int, ...]
    states_gb: float | None = None  # Answers past this keep only their tokens.
    rounds: int = 4
    seconds: float = math.inf
    seconds_per_token: float = 1.0  # roughly, so that a batch fits in the time
    max_new_tokens: int | None = None
    tokens: float = math.inf  # of finished answers and their prompts, that are enough


def answer(engine: Engine, prompts: list[list[int]], job: Answering, progress: Progress) -> Answers:
    """Answer until there are enough tokens, or the time or the rounds run out."""
    started, room = time.monotonic(), free_bytes(torch.device("cpu")) * _HOST_MEMORY_SHARE
    left = room if job.states_gb is None else job.states_gb * 1e9
    examples: list[Example] = []
    unfinished: dict[int, Completion] = {}

    def keep(completion: Completion) -> None:
        nonlocal left
        example = completion.as_example(torch.bfloat16)
        left -= sum(states.nbytes for states in example.features.values())
        examples.append(example if left >= 0 else replace(example, features={}))

    written = held = 0
    for completion in _rounds(engine, prompts, job, room):
        unfinished[completion.index] = completion
        if completion.done:
            keep(unfinished.pop(completion.index))
            written += len(completion.token_ids)
            held += len(examples[-1])
        spent = max((time.monotonic() - started) / job.seconds, held / job.tokens)
        done = max(min(spent, 1), len(examples) / len(prompts) / job.rounds)
        progress("Answering", done, f"{len(examples):,} answers, {written:,} tokens")
        if spent >= 1 and len(completion.token_ids) > 1:
            break
    for completion in unfinished.values():
        keep(completion)
    if usable := [example for example in examples if example.loss_mask.any()]:
        return Answers.split(usable, prompts_ran_out=len(examples) >= len(prompts))
    raise InputError(
        "The model ends every answer at once. Check its chat template and stop tokens."
    )


def _rounds(
    engine: Engine, prompts: list[list[int]], job: Answering, room: float
) -> Iterator[Completion]:
    """vLLM gives only tokens, and sizes its own batches by its cache."""
    embedded = engine if isinstance(engine, EmbeddedEngine) else None
    device = embedded.device if embedded else available_device()
    new_tokens = job.max_new_tokens or _ANSWER_TOKENS[device.type]
    length = mean(map(len, prompts)) + new_tokens
    limits = [
        min(job.seconds / job.seconds_per_token, job.tokens) / length,
        _LARGEST_BATCH[device.type],
    ]
    if embedded:
        target = embedded.target
        cache = embedded.cache_bytes(
            min(max(map(len, prompts)) + new_tokens, engine.context_length)
        )
        states = length * (len(job.taps) + 1) * target.config.hidden_size * target.dtype.itemsize
        limits.append(free_bytes(device) * _DEVICE_MEMORY_SHARE[device.type] / cache)
        limits.append(room / 2 / states)  # Each slot also holds its last answer's.
    batch_size, kept = max(int(min(limits)), 1), job.taps if embedded else None
    for seed in range(job.rounds):
        temperature = _SAMPLING_TEMPERATURE if seed else 0.0
        decoding = Decoding(new_tokens, temperature, 0, batch_size, seed, keep_states=kept)
        yield from engine.stream(prompts, decoding)
