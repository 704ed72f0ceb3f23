"""`paceline generate`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from paceline.pipelines.denoising import denoised, diffusion_checkpoint
from paceline.pipelines.output import Optimized
from paceline.pipelines.runner import EngineName, Runner
from paceline.pipelines.source import DiffusionSource
from paceline.seqpack import InputError, Prompt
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
    top_k: int = 0,
    top_p: float = 1.0,
    max_new_tokens: int = 256,
    batch_size: int = 1,
    seed: int | None = None,
    engine: EngineName = "auto",
    on_text: Callable[[str], object] | None = None,
    on_canvas: Callable[[str, str], object] | None = None,
) -> Iterator[Answer]:
    """Yield each prompt's answer in order, from what `optimize` or `draft` wrote to `folder`.

    `on_text` gets each new piece of the answer that is next to be yielded. `folder` may also
    hold a diffusion model, whose answers come whole. After each denoising step, `on_canvas` gets
    the finished text and the guess at what follows.
    """
    asked = [Prompt.from_text(p) if isinstance(p, str) else p for p in prompts]
    if checkpoint := diffusion_checkpoint(folder):
        if (temperature, top_k, top_p, engine) != (0, 0, 1, "auto"):
            raise InputError(
                "A diffusion model takes no temperature, top-k, top-p or engine. "
                "Its sampler's schedule is in its generation_config.json."
            )
        source = DiffusionSource.open(checkpoint)
        answers = denoised(source, asked, max_new_tokens, batch_size, seed, on_canvas)
        for prompt, (text, token_ids) in zip(asked, answers, strict=True):
            if on_text:
                on_text(text)
            yield Answer(prompt.text, text, token_ids)
        return
    result, runner = Optimized.open(folder), Runner.of(engine)
    result = result if draft else result.guessing(0)
    guesses = result.deployment.most_guesses
    decoding = Decoding(
        max_new_tokens, temperature, guesses, batch_size, seed, top_k=top_k, top_p=top_p
    )
    tokens = [result.source.encode(prompt) for prompt in asked]
    result.source.check_prompts(tokens)
    with runner.open(result) as opened:
        yield from _in_order(
            opened.stream(tokens, decoding), asked, result.source.tokenizer, on_text
        )


def _in_order(
    stream: Iterator[Completion],
    asked: Sequence[Prompt],
    tokenizer: PreTrainedTokenizerBase,
    on_text: Callable[[str], object] | None,
) -> Iterator[Answer]:
    waiting: dict[int, Completion] = {}
    turn = shown = 0
    for completion in stream:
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
