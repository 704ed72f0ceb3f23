"""The rewards that a recipe can name without a file. They follow TRL's calling convention."""

import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

_NUMBER = re.compile(
    r"(?:(?<![\w)])-)?(?:\d+(?:,\d{3}(?!\d))*(?:\.\d+)?|(?<![\w.])\.\d+)(?:e[-+]?\d{1,3})?"
)
_LOCAL_NUMBER = re.compile(r"-?(?:\d[\d. ]*,\d+|\d{1,3}(?: \d{3})+)")  # or perhaps a list
_BOX = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}")


def exact_answer(completions: Sequence[Any], answer: Sequence[Any], **_: Any) -> list[float]:
    r"""1 where the final answers agree: the last `\boxed{}`, or else what follows any `####`.

    If a number is expected, the last number there counts. Other text is compared whole.

    >>> exact_answer(["So 2 + 3 = $5.00.", "5, or 6", "Paris."], ["#### 5", "5", "paris"])
    [1.0, 0.0, 1.0]
    """
    scores = []
    for completion, expected in zip(completions, answer, strict=True):
        if not (wanted := _final("" if expected is None else str(expected))):
            raise ValueError("its row has no answer. Name the column with columns.completion=NAME")
        given = _final(_text(completion))
        if _NUMBER.fullmatch(wanted):
            scores.append(float(_numbers(given)[-1:] == _numbers(wanted)))
        elif _LOCAL_NUMBER.fullmatch(wanted) and not _BOX.search(str(expected)):
            raise ValueError(
                f"the answer {wanted} is ambiguous. "
                f"Write a number as in 1234.5, or text in \\boxed{{}}"
            )
        else:
            scores.append(float(given == wanted))
    return scores


def format_match(completions: Sequence[Any], pattern: str, **_: Any) -> list[float]:
    """1 where `pattern` matches the whole answer. Its dot matches line ends too."""
    return [float(bool(re.fullmatch(pattern, _text(x).strip(), re.DOTALL))) for x in completions]


def length(completion_ids: Sequence[Sequence[int]], tokens: int, **_: Any) -> list[float]:
    """1 for an answer of that many tokens, falling evenly to 0 at none and at twice as many."""
    return [max(1 - abs(len(ids) - tokens) / tokens, 0.0) for ids in completion_ids]


SHIPPED = {"exact_answer": exact_answer, "format": format_match, "length": length}


def _text(completion: Any) -> str:
    return str(completion if isinstance(completion, str) else completion[-1]["content"])


def _final(text: str) -> str:
    text = (_BOX.findall(text) or [text.rpartition("####")[2]])[-1]
    return " ".join(text.casefold().split()).lstrip("$").rstrip(".%$")


def _numbers(text: str) -> list[Decimal]:
    return [Decimal(found.replace(",", "")) for found in _NUMBER.findall(text)]
