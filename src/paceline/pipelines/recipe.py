"""A training recipe's keys."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from paceline.diffusion import Settings
from paceline.draft import Loss, Method
from paceline.quant import FormatName, Scheme
from paceline.seqpack import Overlong, TrainOn

Names = Annotated[
    list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v), Field(min_length=1)
]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Lora(_Section):
    rank: int = Field(16, gt=0)
    alpha: float = Field(32, gt=0)
    dropout: float = Field(0, ge=0, lt=1)
    targets: Names | None = None


class Quant(_Section):
    format: FormatName
    kv_cache: bool = False
    group_size: int | None = None
    keep: Names | None = None
    calibration_tokens: int = Field(32_768, ge=64, le=2**20)

    @property
    def scheme(self) -> Scheme:
        return Scheme(self.format, self.kv_cache, self.group_size, tuple(self.keep or ()))

    @model_validator(mode="after")
    def _is_a_scheme(self) -> Self:
        _ = self.scheme  # It refuses settings that do not go together.
        return self


class Shape(_Section):
    """Of a DiffusionGemma that starts from random weights."""

    layers: int = Field(default=6, ge=2, le=64)
    width: int = Field(default=128, gt=0, le=4096, multiple_of=32)
    canvas: int = Field(default=32, gt=0, le=1024)


class Recipe(_Section):
    """`docs/training.md` describes each key."""

    kind: str
    model: str = Field(min_length=1)
    steps: int | None = Field(None, gt=0)
    epochs: float | None = Field(None, gt=0, le=1e6)
    data: Names
    columns: dict[str, str] = {}
    template_arguments: dict[str, Any] = {}
    warmup_steps: int | None = Field(None, ge=0)
    eval_every: int = Field(100, gt=0)

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("Set steps or epochs, not both")
        return self


class _Optimizing(_Section):
    seed: int = Field(0, ge=0, lt=2**32)
    learning_rate: float | None = Field(None, gt=0)
    max_grad_norm: float = Field(1, gt=0)


class _Stepping(_Optimizing):
    rows_per_step: int = Field(1, gt=0)


class TuningRecipe(Recipe, _Optimizing):
    """Any that changes the model's own weights."""

    capacity: int = Field(4096, gt=1)
    lora: Lora | None = None
    quant: Quant | None = None
    weight_decay: float = Field(0, ge=0)
    activation_checkpointing: bool = False
    eval_data: Names | None = None
    eval_examples: int = Field(256, ge=0)
    save_every: int = Field(100, gt=0)

    @property
    def trains_all(self) -> bool:
        return self.lora is None

    @property
    def default_rate(self) -> float:
        return 2e-4 if self.lora else 2e-5

    @model_validator(mode="after")
    def _deltas_are_plain(self) -> Self:
        if self.quant and self.lora and (self.lora.dropout or self.lora.targets):
            raise ValueError("With quant, lora takes only rank and alpha")
        return self


class SftRecipe(TuningRecipe, _Stepping):
    kind: Literal["sft"] = "sft"
    train_on: TrainOn = "assistant"
    overlong: Overlong = "split"


class DistillRecipe(SftRecipe):
    kind: Literal["distill"] = "distill"  # type: ignore[assignment]
    quant: Quant
    full_weights: bool = False

    @property
    def trains_all(self) -> bool:
        return self.full_weights

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if self.full_weights and self.lora:
            raise ValueError("Set full_weights or lora, not both")
        return self


class DiffusionRecipe(SftRecipe):
    kind: Literal["diffusion"] = "diffusion"  # type: ignore[assignment]
    quant: None = None
    loss: Settings = Settings()
    shape: Shape | None = None
    puzzles: int = Field(100_000, gt=0, le=10**7)


class DraftSettings(_Stepping):
    """What recipes and commands say of a draft. None leaves it to the method or the device."""

    method: Method | None = None
    start: Annotated[str, BeforeValidator(str), Field(min_length=1)] | None = None
    layers: int | None = Field(None, gt=0, le=32)
    guesses: int | None = Field(None, gt=0, le=32)
    draft_vocab_size: int | None = Field(None, gt=1)
    loss: Loss = "kl"
    capacity: int | None = Field(None, gt=1)
    states_gb: float | None = Field(None, ge=0)


class DraftRecipe(Recipe, DraftSettings):
    kind: Literal["draft"] = "draft"
    answers: Literal["target", "data"] = "target"
    prompts: int = Field(20_000, gt=1)
    max_new_tokens: int | None = Field(None, gt=1)


class OnlineDraft(DraftSettings):
    """`docs/online.md` describes the keys from here on."""

    train: bool = True
    speculative_tokens: int = Field(3, gt=0, le=32)
    adaptive: bool = True
    first_answers: int = Field(256, gt=0)
    first_steps: int = Field(100, gt=0)

    @model_validator(mode="after")
    def _only_what_applies(self) -> Self:
        if unused := self.model_fields_set & {"max_grad_norm", "rows_per_step", "states_gb"}:
            raise ValueError(f"draft.{min(unused)} does not apply to an online run")
        return self


class Rollout(_Section):
    prompts: int = Field(default=16, gt=0)
    group_size: int = Field(default=8, gt=0)
    max_new_tokens: int = Field(default=256, gt=0)
    temperature: float = Field(default=1.0, ge=0.05)
    batch_size: int | None = Field(default=None, gt=0)
    engine: Literal["auto", "embedded", "vllm"] = "auto"
    gpus: list[Annotated[int, Field(gt=0)]] | None = None  # The trainer has GPU 0.
    gpu_share: float | None = Field(default=None, gt=0, le=1)


class Reward(_Section):
    function: str = Field(min_length=1)
    weight: float = 1.0
    arguments: dict[str, Any] = {}

    @property
    def name(self) -> str:
        return self.function.rpartition(":")[2]

    @model_validator(mode="before")
    @classmethod
    def _from_a_name(cls, given: Any) -> Any:
        return {"function": given} if isinstance(given, str) else given


Rewards = Annotated[list[Reward], BeforeValidator(lambda v: v if isinstance(v, list) else [v])]


class OnlineRecipe(TuningRecipe):
    """Any that trains on the model's own answers."""

    rollout: Rollout = Rollout()
    rewards: Rewards = []
    draft: OnlineDraft | None = None

    @property
    def default_rate(self) -> float:
        return 2e-5 if self.lora else 2e-6

    @property
    def updates(self) -> int:
        return 1

    @property
    def needs_reference(self) -> bool:
        return False

    @model_validator(mode="after")
    def _no_dropout(self) -> Self:
        if self.lora and self.lora.dropout:
            raise ValueError("With lora.dropout, another policy would train than the one sampled")
        return self


class GrpoLoss(_Section):
    clip: float = Field(default=0.2, gt=0, lt=1)
    clip_high: float | None = Field(default=None, gt=0)
    kl: float = Field(default=0, ge=0)
    importance_cap: float = Field(default=2, ge=1)
    updates: int = Field(default=1, gt=0)
    train_on_cut: bool = True


class GrpoRecipe(OnlineRecipe):
    kind: Literal["grpo"] = "grpo"
    rewards: Rewards = Field(min_length=1)
    loss: GrpoLoss = GrpoLoss()

    @property
    def updates(self) -> int:
        return self.loss.updates

    @property
    def needs_reference(self) -> bool:
        return self.loss.kl > 0

    @model_validator(mode="after")
    def _has_groups(self) -> Self:
        if self.rollout.group_size < 2:
            raise ValueError("GRPO compares answers, so rollout.group_size must be at least 2")
        return self


class OnlineDistillRecipe(OnlineRecipe):
    kind: Literal["distill"] = "distill"
    teacher: str | None = Field(None, min_length=1)

    @property
    def needs_reference(self) -> bool:
        return self.teacher is None

    @model_validator(mode="after")
    def _has_a_teacher(self) -> Self:
        if not (self.teacher or self.quant):
            raise ValueError("Name a teacher, or add a quant section to learn from the original")
        return self
