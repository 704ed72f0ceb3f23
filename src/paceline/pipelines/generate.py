"""`paceline generate`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from paceline.pipelines.machine import default_device, has_compiler
from paceline.pipelines.output import Optimized
from paceline.seqpack import Prompt
from paceline.specdecode import Completion, Decoding


@dataclass(frozen=True)
class Answer:
    prompt: str
    text: str
    token_ids: list[int]  # with the stop token, if one came


def generate(
    folder: str | Path,
    prompts: Sequence[str | Prompt],
    *,
    draft: bool = True,
    temperature: float = 0.0,
    max_new_tokens: int = 256,
    batch_size: int = 1,
    seed: int | None = None,
    on_text: Callable[[str], object] | None = None,
) -> Iterator[Answer]:
    """Yield each prompt's answer in order, from what `optimize` or `draft` wrote to `folder`.

    `on_text` gets each new piece of the answer that is next to be yielded.
    """
    optimized = Optimized.open(folder)
    guesses = optimized.speculative_tokens if draft else 0
    decoding = Decoding(max_new_tokens, temperature, guesses, batch_size, seed)
    asked = [Prompt.from_text(p) if isinstance(p, str) else p for p in prompts]
    tokenizer = optimized.source.tokenizer
    tokens = [optimized.source.encode(prompt) for prompt in asked]
    engine = optimized.load_engine(default_device(), draft=guesses > 0, compiled=has_compiler())

    waiting: dict[int, Completion] = {}
    turn = shown = 0
    for completion in engine.stream(tokens, decoding):
        if completion.index >= turn:
            waiting[completion.index] = completion
        while (first := waiting.get(turn)) and (first.done or on_text):
            text = str(tokenizer.decode(first.token_ids, skip_special_tokens=True))
            # A character can span tokens, and decodes as U+FFFD until its last one comes.
            settled = text if first.done else text.rstrip("\ufffd")
            if on_text and len(settled) > shown:
                on_text(settled[shown:])
                shown = len(settled)
            if not first.done:
                break
            yield Answer(asked[turn].text, text, waiting.pop(turn).token_ids)
            turn, shown = turn + 1, 0
