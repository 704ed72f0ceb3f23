"""Samples to tokens and loss masks, in batches."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import numpy as np

from paceline.seqpack.data.rows import Conversation, Document, Sample
from paceline.seqpack.data.spans import Span, assistant_spans
from paceline.seqpack.data.template import ChatTemplate
from paceline.seqpack.data.tokens import Tokens
from paceline.seqpack.errors import InputError

TrainOn = Literal["assistant", "last", "all"]
_BATCH_CHARACTERS = 2**19


def tokenize(
    samples: Iterable[Sample], template: ChatTemplate, train_on: TrainOn, notes: Counter[str]
) -> Iterator[Tokens]:
    batch: list[tuple[Sample, str, list[Span]]] = []
    size, vocabulary = 0, len(template.tokenizer)
    for sample in samples:
        text, spans = "", list[Span]()
        if isinstance(sample, Conversation):
            text, spans = _rendered(sample, template, train_on, notes)
        elif isinstance(sample, Document):
            text = sample.text
        elif sample.ids.min() < 0 or sample.ids.max() >= vocabulary:
            raise InputError(
                f"{sample.origin} has token ids outside 0 to {vocabulary - 1}. "
                "Were they made for another model?"
            )
        check_unicode(text, sample.origin)
        batch.append((sample, text, spans))
        size += len(sample.ids) if isinstance(sample, Tokens) else len(text)
        if size > _BATCH_CHARACTERS:
            yield from _encoded(batch, template.tokenizer)
            batch, size = [], 0
    yield from _encoded(batch, template.tokenizer)


def check_unicode(text: str, origin: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{origin} has half of a character, {text[error.start]!a}. Remove it."
        ) from error


def _rendered(
    chat: Conversation, template: ChatTemplate, train_on: TrainOn, notes: Counter[str]
) -> tuple[str, list[Span]]:
    chat = template.adapt(chat, notes)
    if not (text := template.render(chat)):
        raise InputError(f"{chat.origin} is empty under the chat template. Check its roles.")
    if train_on == "all":
        return text, [(0, len(text))]
    turns = list(assistant_spans(template, chat, text, notes).items())
    turns = turns[-1:] if train_on == "last" else turns
    return text, [s for i, spans in turns if chat.messages[i].get("weight") != 0 for s in spans]


def _encoded(batch: list[tuple[Sample, str, list[Span]]], tokenizer: Any) -> Iterator[Tokens]:
    def encodings(kind: type, special: bool) -> Iterator[Any]:
        texts = [text for sample, text, _ in batch if isinstance(sample, kind)]
        options = {"add_special_tokens": special, "return_attention_mask": False, "verbose": False}
        return iter(tokenizer(texts, **options).encodings if texts else ())

    chats, documents = encodings(Conversation, False), encodings(Document, True)
    for sample, _, spans in batch:
        if isinstance(sample, Conversation):
            yield _masked(next(chats), spans, sample.origin)
        elif isinstance(sample, Document):
            ids = next(documents).ids
            if (end := tokenizer.eos_token_id) is not None and ids[-1:] != [end]:
                ids.append(end)
            yield Tokens(np.array(ids), np.ones(len(ids), bool), sample.origin, is_text=True)
        else:
            yield sample


def _masked(encoding: Any, spans: list[Span], origin: str) -> Tokens:
    """A token is learned if any of it lies in a span."""
    mask, tokens = np.zeros(len(encoding), bool), range(len(encoding))
    for start, end in spans:
        first = bisect_right(tokens, start, key=lambda token: encoding.token_to_chars(token)[1])
        stop = bisect_left(tokens, end, key=lambda token: encoding.token_to_chars(token)[0])
        mask[first:stop] = True
    return Tokens(np.array(encoding.ids), mask, origin, is_text=False)
