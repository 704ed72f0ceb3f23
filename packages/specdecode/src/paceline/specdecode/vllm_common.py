"""What the two ways to run vLLM have in common: requests, counters, and the state of a refit."""

import logging
import re
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any
from uuid import uuid4

from paceline.specdecode.completion import Acceptance, Completion, Decoding
from paceline.specdecode.engine import Engine, Weights
from paceline.specdecode.extraction import Extraction, check_states

_COUNTER = re.compile(r"vllm:spec_decode_num_(drafts|accepted_tokens_per_pos)(_total)?")
_log = logging.getLogger(__name__)


class VllmBase(Engine):
    """vLLM has no way back from a refit that fails, so only a whole one lets it generate again."""

    def __init__(self, extraction: Extraction | None) -> None:
        self.extraction, self._mixed = extraction, set[str]()

    def _stream(self, prompts: Sequence[Sequence[int]], decoding: Decoding) -> Iterator[Completion]:
        check_states(decoding, self.extraction)
        if self._mixed:
            raise RuntimeError(f"A refit of the {min(self._mixed)} failed. Refit it again.")
        completions = (Completion(index, list(prompt)) for index, prompt in enumerate(prompts))
        # Only one call's prompts share a cache, so that a repeated call is timed like the first.
        return self._answer(completions, decoding, salt=uuid4().hex)

    def _sampling(self, completion: Completion, decoding: Decoding) -> dict[str, Any]:
        """With every setting given, since a server fills the rest in from the checkpoint."""
        return {
            "max_tokens": self._limit(completion.prompt_ids, decoding),
            "temperature": decoding.temperature,
            "top_k": decoding.top_k,
            "top_p": decoding.top_p,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "seed": decoding.seed_of(completion.index) if decoding.temperature else None,
            "logprobs": 0 if decoding.logprobs else None,
        }

    def _refit(self, weights: Weights, draft: bool) -> None:
        part = "draft" if draft else "target"
        if self.extraction and not draft:
            weights = self.extraction.following(weights)
        self._pause()
        if self._mixed:  # An update that was cut off is still open.
            self._abandon()
        earlier, started = set(self._mixed), False
        self._mixed.add(part)  # Even starting can move weights.
        try:
            self._call("start_draft_weight_update" if draft else "start_weight_update")
            started = True
            self._send(weights)
        except BaseException as error:
            self._abandon()
            if draft and not (started or earlier) and isinstance(error, Exception):
                self._mixed.clear()  # It has no draft, and the target was not touched.
                self._resume()
            raise
        self._call("finish_weight_update")
        self._mixed.discard(part)
        if self._mixed:
            _log.warning("vLLM answers again only after a refit of the %s.", min(self._mixed))
        else:
            self._resume()

    def _abandon(self) -> None:
        """End the update, so that another can start. vLLM objects to what is missing."""
        with suppress(Exception):
            self._call("finish_weight_update")

    @abstractmethod
    def _answer(
        self, completions: Iterator[Completion], decoding: Decoding, salt: str
    ) -> Iterator[Completion]: ...

    @abstractmethod
    def _pause(self) -> None:
        """Let no request run, and clear the prefix cache."""

    @abstractmethod
    def _resume(self) -> None: ...

    @abstractmethod
    def _call(self, method: str) -> None: ...

    @abstractmethod
    def _send(self, weights: Weights) -> None: ...


def acceptance_in(metrics: Iterable[Any]) -> Acceptance:
    """From Prometheus metric families."""
    total = Acceptance()
    for sample in (sample for family in metrics for sample in family.samples):
        if _COUNTER.fullmatch(sample.name):
            count, position = int(sample.value), sample.labels.get("position")
            total += Acceptance(0, [0] * int(position) + [count]) if position else Acceptance(count)
    return total
