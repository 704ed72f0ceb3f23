"""Which characters of a rendered chat the assistant would write.

Rendering longer and longer prefixes would be quadratic, and wrong for a template that rewrites
earlier turns. So the whole chat is rendered a second time, with a marker at the end of each answer
and of the message before it. A turn starts after the generation prompt that follows the earlier
marker, and ends with the first end-of-turn token after its own.
"""

import re
from bisect import bisect_left, bisect_right
from collections import Counter
from contextlib import suppress
from dataclasses import replace

from paceline.seqpack.data.messages import Message
from paceline.seqpack.data.rows import Conversation
from paceline.seqpack.data.template import ChatTemplate
from paceline.seqpack.errors import InputError

_MARKER = re.compile(r"Zq7Mark(\d+[tc])kraM7qZ")  # t ends a message's text, c its last call's name

Span = tuple[int, int]


def assistant_spans(
    template: ChatTemplate, chat: Conversation, text: str, notes: Counter[str]
) -> dict[int, list[Span]]:
    """For each of the assistant's messages, its places in `text`, which is `chat` rendered."""
    answers = [i for i, message in enumerate(chat.messages) if message["role"] == "assistant"]
    if not answers:
        return {}
    finder = _Finder(template, chat, text, {*answers, *(i - 1 for i in answers)})
    if any(finder.lacks(i) or (i and finder.lacks(i - 1)) for i in answers):
        notes["Rows with a message whose text the chat template leaves out"] += 1
    spans = {index: finder.spans(index) for index in answers}
    if finder.unended:
        notes["Rows with an answer that the chat template gives no end-of-turn token"] += 1
    return spans


def _marker(index: int, kind: str) -> str:
    return f"Zq7Mark{index}{kind}kraM7qZ"


def _marked(message: Message, index: int) -> Message:
    """Templates test and trim the ends of a text, so the marker goes inside them."""
    marked, content = dict(message), message["content"]
    if core := content.rstrip().removesuffix("</tool_response>"):
        marked["content"] = core + _marker(index, "t") + content[len(core) :]
    if calls := message.get("tool_calls"):
        function = calls[-1]["function"]
        function = function | {"name": function["name"] + _marker(index, "c")}
        marked["tool_calls"] = [*calls[:-1], calls[-1] | {"function": function}]
    return marked


def _unmarked(marked: str) -> tuple[str, dict[str, int]]:
    """The text without markers, and where each first stood, in order."""
    parts, places, at = _MARKER.split(marked), dict[str, int](), 0
    for piece, name in zip(parts[::2], parts[1::2], strict=False):
        at += len(piece)
        places.setdefault(name, at)
    return "".join(parts[::2]), places


def _shared(one: str, other: str) -> int:
    """The length of the start that both have."""
    differences = (i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


class _Finder:
    def __init__(
        self, template: ChatTemplate, chat: Conversation, text: str, wanted: set[int]
    ) -> None:
        marked = [_marked(m, i) if i in wanted else m for i, m in enumerate(chat.messages)]
        self.template, self.chat, self.marked, self.text = template, chat, marked, text
        same, self.places = _unmarked(template.render(replace(chat, messages=marked)))
        if same != text:
            raise self._lost("its layout depends on how a message ends")
        self.answers = [i for i, m in enumerate(marked) if m["role"] == "assistant"]
        self.unended = False
        self.limits = [*self.places.values(), len(text) + 1]
        self.openings: dict[str, list[str]] = {}  # by the role before, longest first

    def lacks(self, index: int) -> bool:
        marked = self.chat.messages[index]["content"] != self.marked[index]["content"]
        return marked and f"{index}t" not in self.places

    def spans(self, index: int) -> list[Span]:
        content = self.chat.messages[index]["content"].strip()
        said, called = self.places.get(f"{index}t"), self.places.get(f"{index}c")
        if said is None and called is None and content.rpartition("</think>")[2]:
            raise self._lost(f"it leaves message {index + 1} out")
        if index:
            start = self._start(index)
        elif said and self.text.endswith(content, 0, said):  # A greeting, with no prompt before it.
            start = said - len(content)
        else:
            return []
        if called is None:
            return [(start, self._end(self.template.turn_end, max(said or 0, start)))]
        end = self._end(self.template.call_end, called, said)
        if said is None or said <= end:
            return [(start, end)]
        # The template put the tools' results between the calls and the text.
        return [(start, end), (said - len(content), self._end(self.template.turn_end, said))]

    def _end(self, closer: re.Pattern[str] | None, anchor: int, own: int | None = None) -> int:
        after = bisect_right(self.limits, anchor)
        limit = self.limits[after + (self.limits[after] == own)]
        found = closer.search(self.text, anchor, limit) if closer else None
        self.unended |= found is None
        return found.end() if found else anchor

    def _start(self, index: int) -> int:
        role, place = self.chat.messages[index - 1]["role"], self.places.get(f"{index - 1}t")
        for opening in self.openings.get(role, ()) if place else ():
            if self.text.startswith(opening, place):
                return (place or 0) + len(opening)

        if (turn := bisect_left(self.answers, index)) > 1:
            # The opening seldom depends on more than the chat's start and the latest round.
            first, latest = self.answers[0], self.answers[turn - 1]
            with suppress(InputError):
                anchor, base, opening = self._opening(
                    self.marked[:first] + self.marked[latest:index]
                )
                if int(anchor[:-1] or -1) >= latest and self.text.startswith(opening, base):
                    return base + len(opening)

        anchor, base, opening = self._opening(self.marked[:index])
        openings = [opening]
        if not self.text.startswith(opening, base):
            # The prompt may open a block of reasoning that this turn does not have.
            openings.append(self._matching_tokens(opening, base))
            before = replace(self.chat, messages=self.marked[:index])
            closed, ends = _unmarked(self.template.render(before))
            least = _shared(closed[ends.get(anchor, 0) :], opening)
            if len(openings[-1]) <= least and not self._starts_text(index, base, openings[-1]):
                raise self._lost(f"message {index + 1} does not follow its generation prompt")
        if anchor == f"{index - 1}t" and role != "assistant":
            self.openings[role] = openings
        return base + len(openings[-1])

    def _opening(self, messages: list[Message]) -> tuple[str, int, str]:
        """The last marker in a prompt, its place in the whole text, and what follows it."""
        marked = self.template.render(replace(self.chat, messages=messages), prompting=True)
        prompt, places = _unmarked(marked)
        anchor = next((name for name in reversed(places) if name in self.places), "")
        return anchor, self.places.get(anchor, 0), prompt[places.get(anchor, 0) :]

    def _starts_text(self, index: int, base: int, opening: str) -> bool:
        content, start = self.chat.messages[index]["content"].strip(), base + len(opening)
        said = self.places.get(f"{index}t", 0)
        return said > start and self.text[start:said].strip() == content

    def _matching_tokens(self, opening: str, base: int) -> str:
        """As much of `opening` as stands at `base`, in whole tokens."""
        same = _shared(opening, self.text[base : base + len(opening)])
        encoded = self.template.tokenizer(
            opening, add_special_tokens=False, return_offsets_mapping=True
        )
        ends = [end for _, end in encoded["offset_mapping"] if end <= same]
        return opening[: max(ends, default=0)]

    def _lost(self, reason: str) -> InputError:
        return InputError(
            f"{self.chat.origin}: cannot tell which part the assistant wrote under this chat "
            f"template, since {reason}. Check that the roles alternate, or remove the row."
        )
