"""The figures of a run. Field names are the keys of its JSON."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class Stage:
    name: str
    tokens_per_second: float
    speedup: float  # over the first stage
    gain: float  # over the stage before
    share_of_gain: float


def stage_gains(speeds: Mapping[str, float]) -> list[Stage]:
    """Compare each stage's tokens/s with the one before it.

    Gains multiply, so a stage's share is that of its logarithm. One that loses speed has none.
    """
    rates = list(speeds.values())
    gains = [rate / before for rate, before in zip(rates, rates[:1] + rates, strict=False)]
    logs = [max(math.log(gain), 0.0) for gain in gains]
    return [
        Stage(name, rate, rate / rates[0], gain, log / (sum(logs) or 1))
        for (name, rate), gain, log in zip(speeds.items(), gains, logs, strict=True)
    ]


@dataclass(frozen=True)
class Speculation:
    speculative_tokens: int
    tokens_per_second: float
    acceptance_length: float
    acceptance_by_position: list[float]
    prompts: int
    batch_size: int = 1


@dataclass(frozen=True)
class Measurement:
    tokens_per_second: float
    speedup: float
    acceptance_length: float
    speculative_tokens: int
    kl: float
    top1_agreement: float
    kl_tokens: int
    kl_by_prompt: list[float]
    stages: list[Stage]
    prompts: int  # that the stages were timed on
    speculation: list[Speculation]
    device: str
    baseline_dtype: str
    compiled: bool
    batch_size: int
    max_new_tokens: int
    temperature: float
    weights: str = "quantized weights"  # their format, and whether the engine emulates it
    engine: str = "embedded"  # or "vllm"

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def table(self) -> list[list[str]]:
        """The stages as text, under a row of headings."""
        guesses = self.speculative_tokens
        embedded = "+ embedded engine" + ("" if self.compiled else ", uncompiled")
        labels = {
            "original": f"Original: transformers, {self.baseline_dtype}",
            "engine": "+ vLLM" if self.engine == "vllm" else embedded,
            "quantized": f"+ {self.weights}",
            "draft": f"+ draft, {guesses} ahead" if guesses else "+ draft, not used",
        }
        if all(stage.name != "engine" for stage in self.stages):
            labels["quantized"] = f"{labels['engine']}, {self.weights}"
        rows = [["Stage", "Tokens/s", "Speedup", "Own gain", "Share"]]
        for index, s in enumerate(self.stages):
            gain = [f"{s.gain:.2f}x", f"{s.share_of_gain:.0%}"] if index else ["", ""]
            rows.append([labels[s.name], f"{s.tokens_per_second:.1f}", f"{s.speedup:.2f}x", *gain])
        return rows

    @property
    def conditions(self) -> str:
        sampling = f"temperature {self.temperature:g}" if self.temperature else "greedy"
        return (
            f"{self.device}. Batch {self.batch_size}, {sampling}, "
            f"up to {self.max_new_tokens} new tokens. Prompts timed: {self.prompts}"
        )


@dataclass(frozen=True)
class Evaluation:
    step: int
    acceptance_length: float


@dataclass(frozen=True)
class Training:
    method: str
    answers: int
    answer_tokens: int
    stored_bytes: int  # of the target's states
    trained_tokens: int
    draft_vocab_size: int
    losses: list[float]  # one a step
    guesses: int  # at which the held-out answers were scored
    held_out: list[Evaluation]
    kept_step: int
    too_little_data: str | None


@dataclass(frozen=True)
class Attempt:
    format: str
    step: str
    kl: float


@dataclass(frozen=True)
class LayerShare:
    layer: str
    share: float  # of the KL


@dataclass(frozen=True)
class Quantization:
    format: str
    kv_cache: bool
    kl: float
    kl_limit: float
    top1_agreement: float
    kl_tokens: int
    original_bytes: int
    bytes: int
    attempts: list[Attempt]  # all that was done, in order
    sensitive_layers: list[LayerShare]  # before any was kept in floats
    float_layers: list[str]
    layer_by_layer: bool
    seconds: float

    @property
    def summary(self) -> list[str]:
        cache = " with an FP8 KV cache" if self.kv_cache else ""
        sizes = f"{self.bytes / 1e6:,.1f} MB, from {self.original_bytes / 1e6:,.1f}"
        lines = [
            f"Format: {self.format}{cache}. {sizes}.",
            f"KL on {self.kl_tokens:,} held-out tokens: {self.kl:.3g} nats a token, with a limit "
            f"of {self.kl_limit:g}. {self.top1_agreement:.1%} have the same top token.",
            *(f"{a.format}, {a.step}: KL {a.kl:.3g}" for a in self.attempts if self.attempts[1:]),
        ]
        if self.layer_by_layer:
            lines.append("The device held one layer at a time, which rules out distillation.")
        return lines


@dataclass(frozen=True)
class Report:
    model: str
    data: str | None
    format: str
    serve_command: str
    budget_seconds: float
    seconds: float
    held_out_prompts: int
    too_long_prompts: int
    quantization: Quantization
    training: Training | None  # None for n-gram lookup
    measurement: Measurement

    def as_dict(self) -> dict[str, Any]:
        """With the measurement's keys at the top, where `bench` has them."""
        fields = asdict(self)
        measurement: dict[str, Any] = fields.pop("measurement")
        return measurement | fields
