"""Guessing with no draft model, from where a sequence's last tokens came up before."""

from array import array
from collections.abc import Mapping

from paceline.specdecode.cache import Slots
from paceline.specdecode.graphs import Graphs

SHORTEST, LONGEST = 2, 4  # tokens that must match


class Lookup:
    taps: tuple[int, ...] = ()

    def propose(
        self, slots: Slots, sequences: Mapping[int, list[int]], count: int, graphs: Graphs
    ) -> list[list[int]]:
        return [following(tokens, count) for tokens in sequences.values()]


def following(tokens: list[int], count: int) -> list[int]:
    """What came after the first of the longest matches, as in vLLM.

    >>> following([1, 2, 3, 4, 9, 2, 3], count=2), following([1, 2, 3], count=2)
    ([4, 9], [])
    """
    # One character a token lets `str.find` do the search.
    text = array("I", tokens).tobytes().decode("utf-32-le", "surrogatepass")
    for size in range(LONGEST, SHORTEST - 1, -1):
        if (start := text.find(text[-size:], 0, -1)) >= 0:
            return tokens[start + size : start + size + count]
    return []
