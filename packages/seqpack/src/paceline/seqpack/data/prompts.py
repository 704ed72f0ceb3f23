"""Prompts: conversations that wait for the assistant's turn."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, Any

from paceline.seqpack.data.rows import Conversation, Document, Sample, read_samples
from paceline.seqpack.data.sources import Data, find_files
from paceline.seqpack.data.template import ChatTemplate
from paceline.seqpack.data.tokenizing import check_unicode
from paceline.seqpack.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class Prompt(Conversation):
    origin: str = "The prompt"
    answer: str = ""  # the text with which its row went on

    @classmethod
    def from_text(cls, text: str) -> "Prompt":
        return cls([{"role": "user", "content": text}])

    @property
    def text(self) -> str:
        """The last message."""
        return str(self.messages[-1]["content"])

    def encode(
        self, tokenizer: "PreTrainedTokenizerBase", arguments: Mapping[str, Any] | None = None
    ) -> list[int]:
        """The tokens of the model's own chat template, up to where the answer starts.

        `arguments` go to the template, unless the prompt has its own.
        """
        template = ChatTemplate(tokenizer, arguments)
        text = template.render(template.adapt(self, Counter()), prompting=True)
        check_unicode(text, self.origin)
        return list(tokenizer.encode(text, add_special_tokens=False))


def stream_prompts(data: Data, columns: Mapping[str, str] | None = None) -> Iterator[Prompt]:
    """Each row up to its closing answer. Plain text is taken as a user's message."""
    return map(_prompt, read_samples(find_files(data), columns or {}, Counter()))


def read_prompts(
    data: Data, columns: Mapping[str, str] | None = None, limit: int | None = None
) -> list[Prompt]:
    """The first `limit` of `stream_prompts`. Later rows are not read."""
    if not (prompts := list(islice(stream_prompts(data, columns), limit))):
        raise InputError(f"{data} has no prompts.")
    return prompts


def _prompt(sample: Sample) -> Prompt:
    if isinstance(sample, Document):
        return replace(
            Prompt.from_text(sample.text), origin=sample.origin, category=sample.category
        )
    if not isinstance(sample, Conversation):
        raise InputError(f"{sample.origin} has token ids, but a prompt must be text.")
    messages, answer = list(sample.messages), ""
    while messages and messages[-1]["role"] == "assistant":
        answer = messages.pop()["content"]
    if not any(m["role"] == "user" and m["content"].strip() for m in messages):
        raise InputError(f"{sample.origin} has no text from the user. Fill it in, or remove it.")
    return replace(Prompt(**vars(sample)), messages=messages, answer=answer)
