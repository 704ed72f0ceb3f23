"""A model's chat template, and what probing it shows."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateError

from paceline.seqpack.data.messages import REASONING, Message, messages_of
from paceline.seqpack.data.rows import Conversation
from paceline.seqpack.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_PROBE = "PacelineProbe"
_USER = {"role": "user", "content": "Question"}
_ANSWER = {"role": "assistant", "content": _PROBE}
_CALL = {"role": "assistant", "tool_calls": [{"name": _PROBE, "arguments": {"key": "value"}}]}
_TOOL = {
    "type": "function",
    "function": {
        "name": _PROBE,
        "description": "A tool",
        "parameters": {
            "type": "object",
            "properties": {"key": {"type": "string", "description": "A key"}},
        },
    },
}


class ChatTemplate:
    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", arguments: Mapping[str, Any] | None = None
    ) -> None:
        self.tokenizer, self.arguments = tokenizer, dict(arguments or {})

    def render(self, chat: Conversation, *, prompting: bool = False) -> str:
        """`prompting` adds the opening of the assistant's next turn."""
        if not self.tokenizer.chat_template:
            raise InputError(
                f"{chat.origin} is a chat, but the model has no chat template. Name an "
                "instruction-tuned model, or put a chat_template.jinja in its folder."
            )
        fixed = {"tools": chat.tools, "add_generation_prompt": prompting, "tokenize": False}
        options: dict[str, Any] = {**self.arguments, **chat.template_arguments, **fixed}
        if reserved := {"chat_template", "continue_final_message"} & options.keys():
            raise InputError(f"{chat.origin}: {min(reserved)} is not a template's argument.")
        try:
            return str(self.tokenizer.apply_chat_template(chat.messages, **options))
        except (TemplateError, TypeError, ValueError, LookupError, AttributeError) as error:
            raise InputError(f"{chat.origin} does not fit the chat template: {error}") from error

    def adapt(self, chat: Conversation, notes: Counter[str]) -> Conversation:
        """Put tool calls in a form that the template shows, and count what it does not show."""
        if chat.tools and not self._shows_tools:
            notes["Rows whose tool definitions the chat template leaves out"] += 1
        if any(REASONING[0] in message for message in chat.messages) and not self._shows_reasoning:
            notes["Rows whose reasoning the chat template leaves out"] += 1
        if not any("tool_calls" in message for message in chat.messages):
            return chat
        if self._call_form is _as_content:
            notes["Rows whose tool calls are JSON text, since the chat template has none"] += 1
        messages = [self._call_form(m) if "tool_calls" in m else m for m in chat.messages]
        return replace(chat, messages=messages)

    @cached_property
    def turn_end(self) -> re.Pattern[str] | None:
        """Matches the token that ends an answer, in the last turn or in an earlier one."""
        last = self._after_probe([_USER, _ANSWER]) or ""
        earlier = self._after_probe([_USER, _ANSWER, _USER]) or ""
        between = self._after_probe([_ANSWER | {"role": "user"}, _USER | {"role": "assistant"}])
        openers = self._added.findall(between or "")[1:]
        # Of adjacent tokens, as in `</answer><eos>`, generation stops at the last.
        run = re.search(f"(?:{self._added.pattern})+", last)
        closers = [t for t in self._added.findall(run[0] if run else "") if t not in openers]
        ends = [token for token in closers if token in earlier][-1:]
        ends = ends or (closers[-1:] or last.split()[:1]) + self._added.findall(earlier)[:1]
        return _any_of(ends) if ends else None

    @cached_property
    def call_end(self) -> re.Pattern[str] | None:
        """Matches the token that ends a turn of tool calls."""
        call = self._call_form(messages_of([_CALL], "")[0])
        last = self._after_probe([_USER, call]) or ""
        if self.turn_end and self.turn_end.search(last):
            return self.turn_end
        own = self._added.findall(last)[-1:]
        return _any_of(own) if own else self.turn_end

    @cached_property
    def _added(self) -> re.Pattern[str]:
        tokens = map(str, self.tokenizer.added_tokens_decoder.values())
        return _any_of([token for token in tokens if token.strip()] or ["\0"])

    @cached_property
    def _shows_tools(self) -> bool:
        return self._after_probe([_USER], [_TOOL]) is not None

    @cached_property
    def _shows_reasoning(self) -> bool:
        thought = {"role": "assistant", "content": "Answer"} | dict.fromkeys(REASONING, _PROBE)
        return self._after_probe([_USER, thought]) is not None

    @cached_property
    def _call_form(self) -> Any:
        [call] = messages_of([_CALL], "")
        shown = (f for f in (dict, _as_strings) if self._after_probe([_USER, f(call)]) is not None)
        return next(shown, _as_content)

    def _after_probe(self, messages: list[Any], tools: list[Any] | None = None) -> str | None:
        """The text from the probe to the next message, or None if it is not shown."""
        try:
            text = self.render(Conversation(messages, tools))
        except InputError:
            return None
        return text.rpartition(_PROBE)[2].partition(_USER["content"])[0] if _PROBE in text else None


def _any_of(texts: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))))


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _as_strings(message: Message) -> Message:
    calls = [
        call | {"function": call["function"] | {"arguments": _dump(call["function"]["arguments"])}}
        for call in message["tool_calls"]
    ]
    return message | {"tool_calls": calls}


def _as_content(message: Message) -> Message:
    lines = [message["content"], *(_dump(call["function"]) for call in message["tool_calls"])]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, lines))}
