"""What vLLM is to run, as its options and as a command."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from paceline.draft import read_draft_config
from paceline.specdecode import lookup
from paceline.specdecode.pairing import damage, mismatches, refuse

# Otherwise vLLM contacts an outside address to learn its own, and sends usage statistics.
PRIVATE_ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
}


@dataclass(frozen=True)
class Deployment:
    target: str  # a folder or a Hub name
    draft: str | None = None  # a folder. With none, guesses come from n-gram lookup.
    speculative_tokens: int = 0
    method: str | None = None  # By default it is read from the draft.
    lengths_by_batch: Sequence[Sequence[int]] = ()  # (fewest sequences, most sequences, guesses)
    options: Mapping[str, Any] = field(default_factory=dict)  # more of vLLM's engine arguments

    @property
    def config(self) -> PreTrainedConfig:
        return AutoConfig.from_pretrained(self.target, trust_remote_code=False)

    @property
    def most_guesses(self) -> int:
        return max([self.speculative_tokens, *(count for *_, count in self.lengths_by_batch)])

    def check(self) -> None:
        """Refuse damaged files, and a pair that does not match."""
        if Path(self.target).is_dir():
            refuse(damage(Path(self.target)))
        if self.draft and self.most_guesses:
            refuse(mismatches(self.config, Path(self.draft)))

    @property
    def arguments(self) -> dict[str, Any]:
        """For `vllm.LLM`, beside the target."""
        # vLLM refuses a context that its cache cannot hold. -1 is the longest that it can.
        options = {"max_model_len": -1, **self.options}
        if not self.most_guesses:
            return options
        config: dict[str, Any]
        if self.draft:
            method = self.method or read_draft_config(self.draft, self.config).method
            config = {"method": method, "model": self.draft}
        else:
            config = {"method": "ngram", "prompt_lookup_min": lookup.SHORTEST}
            config["prompt_lookup_max"] = lookup.LONGEST
        config["num_speculative_tokens"] = self.most_guesses
        if {count for *_, count in self.lengths_by_batch} - {self.most_guesses}:
            config["num_speculative_tokens_per_batch_size"] = self.lengths_by_batch
        return {"speculative_config": config, **options}

    @property
    def command(self) -> list[str]:
        words = ["vllm", "serve", self.target]
        for name, value in self.arguments.items():
            flag = name.replace("_", "-")
            if isinstance(value, bool):
                words.append(f"--{flag}" if value else f"--no-{flag}")
            elif isinstance(value, int | float):
                words.append(f"--{flag}={value}")
            else:
                words += [f"--{flag}", value if isinstance(value, str) else json.dumps(value)]
        return words
