"""`transformers.generate`, which speeds are compared with."""

from collections.abc import Collection, Iterator, Sequence

import torch
from transformers import GenerationConfig, PreTrainedModel

from paceline.specdecode import Acceptance, Completion, Decoding


class Baseline:
    """It applies none of the checkpoint's own sampling settings or penalties."""

    def __init__(self, model: PreTrainedModel, stop_tokens: Collection[int]) -> None:
        self.model, self.stop_tokens = model, stop_tokens
        ends = [*stop_tokens] or None
        model.generation_config = GenerationConfig(eos_token_id=ends, pad_token_id=0)

    def stream(self, prompts: Sequence[list[int]], decoding: Decoding) -> Iterator[Completion]:
        """All the prompts are one batch."""
        width = max(map(len, prompts))
        padded = [[-1] * (width - len(prompt)) + prompt for prompt in prompts]
        tokens = torch.tensor(padded, device=self.model.device)
        sampling = {"do_sample": True, "temperature": decoding.temperature, "top_k": 0}
        rows = self.model.generate(  # type: ignore[operator]
            tokens.clamp(min=0),
            attention_mask=tokens >= 0,
            max_new_tokens=decoding.max_new_tokens,
            **(sampling if decoding.temperature else {}),
        )
        for index, row in enumerate(rows[:, width:].tolist()):
            end = next((i + 1 for i, token in enumerate(row) if token in self.stop_tokens), None)
            yield Completion(index, prompts[index], row[:end], done=True)

    def acceptance(self) -> Acceptance:
        return Acceptance()
