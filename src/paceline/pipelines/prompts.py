"""The prompts of a run: the user's or the model's own, with some held out."""

import hashlib
import json
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from paceline.pipelines.budget import Costs
from paceline.pipelines.progress import Progress
from paceline.pipelines.source import Source
from paceline.seqpack import Data, InputError, Prompt, stream_prompts
from paceline.specdecode import Decoding, Engine

_LONGEST = 2048  # tokens. Every slot of the cache is as long as the longest prompt.
_MOST_HELD_OUT = 32
_WRITTEN_TOKENS = 64
_FEWEST_WRITTEN, _MOST_WRITTEN = 8, 20_000


@dataclass(frozen=True)
class Prompts:
    """Token ids. No prompt comes twice, so none is both trained on and held out."""

    train: list[list[int]]
    held_out: list[list[int]]
    too_long: int  # how many were left out
    answers: Mapping[tuple[int, ...], str] = field(default_factory=dict)  # that their rows had


def load_prompts(
    data: Data, source: Source, most: int, columns: Mapping[str, str] | None = None
) -> Prompts:
    """Read `data`, and keep a random `most` of its distinct prompts: those of lowest hash."""
    kept: dict[bytes, Prompt] = {}
    for prompt in stream_prompts(data, columns):
        text = json.dumps([prompt.messages, prompt.tools, prompt.template_arguments], default=str)
        kept[hashlib.sha256(text.encode()).digest()] = prompt
        if len(kept) > 2 * most:
            kept = {key: kept[key] for key in sorted(kept)[:most]}
    return _hold_out((kept[key] for key in sorted(kept)[:most]), source, str(data))


def write_prompts(
    engine: Engine,
    source: Source,
    seconds: float,
    costs: Costs,
    progress: Progress,
    fewest: int = _FEWEST_WRITTEN,
    seed: int = 0,
) -> Prompts:
    """Have the model continue an empty user turn, which gives a request (arXiv 2406.08464)."""
    tokenizer, started = source.tokenizer, time.monotonic()
    expected = int(seconds / costs.batched_token / _WRITTEN_TOKENS)
    batch_size = min(max(expected // 4, fewest), 32)
    decoding = Decoding(_WRITTEN_TOKENS, temperature=1.0, batch_size=batch_size, seed=seed)
    special = {i for i, token in tokenizer.added_tokens_decoder.items() if token.special}
    special |= engine.stop_tokens
    texts, finished = [], 0
    for completion in engine.stream([_user_turn_opening(source)] * _MOST_WRITTEN, decoding):
        if not completion.done:
            continue
        finished += 1
        ids = list(takewhile(lambda token: token not in special, completion.token_ids))
        if text := str(tokenizer.decode(ids)).strip():
            texts.append(text)
        done = (time.monotonic() - started) / seconds
        progress("Writing prompts", min(done, 1), f"{len(texts):,} prompts")
        if done >= 1 and finished >= fewest:
            break
    return _hold_out(map(Prompt.from_text, texts), source, "What the model wrote")


def _user_turn_opening(source: Source) -> list[int]:
    marker, tokenizer = "PACELINE-USER-TEXT", source.tokenizer
    options: dict[str, Any] = {**source.template_arguments, "tokenize": False}
    text = tokenizer.apply_chat_template(Prompt.from_text(marker).messages, **options)
    opening = tokenizer.encode(str(text).partition(marker)[0], add_special_tokens=False)
    if not opening:
        raise InputError("The chat template does not open a user's turn. Give prompts with --data.")
    return list(opening)


def _hold_out(prompts: Iterable[Prompt], source: Source, origin: str) -> Prompts:
    config = source.config.get_text_config()
    longest = min(_LONGEST, config.max_position_embeddings * 3 // 4)
    distinct = {tuple(source.encode(prompt)): prompt.answer for prompt in prompts}
    usable = [list(tokens) for tokens in distinct if len(tokens) <= longest]
    if len(usable) < 3:
        raise InputError(
            f"{origin} has {len(usable)} of the 3 different prompts, of up to {longest} tokens, "
            "that it takes to train and to test. Give --data a file with hundreds."
        )
    if max(map(max, usable)) >= config.vocab_size:
        raise InputError(
            f"The tokenizer of {source.name} has more tokens than its model. Fix the pair."
        )
    held = min(max(len(usable) // 10, 1), _MOST_HELD_OUT)
    return Prompts(usable[held:], usable[:held], len(distinct) - len(usable), distinct)
