"""A training recipe: its keys, and reading it from YAML."""

import io
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from glob import escape, glob
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar, get_args

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from yaml import YAMLError

from paceline.diffusion import Settings
from paceline.draft import Loss, Method
from paceline.quant import FormatName, Scheme
from paceline.seqpack import InputError, Overlong, TrainOn

_PATH_KEYS = ("model", "data", "eval_data", "start")
Names = Annotated[
    list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v), Field(min_length=1)
]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


Section = TypeVar("Section", bound=_Section)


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


class _Recipe(_Section):
    """`docs/training.md` describes each key."""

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


class _Stepping(_Section):
    seed: int = Field(0, ge=0, lt=2**32)
    rows_per_step: int = Field(1, gt=0)
    learning_rate: float | None = Field(None, gt=0)
    max_grad_norm: float = Field(1, gt=0)


class SftRecipe(_Recipe, _Stepping):
    kind: Literal["sft"] = "sft"
    train_on: TrainOn = "assistant"
    capacity: int = Field(4096, gt=1)
    overlong: Overlong = "split"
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

    @model_validator(mode="after")
    def _deltas_are_plain(self) -> Self:
        if self.quant and self.lora and (self.lora.dropout or self.lora.targets):
            raise ValueError("With quant, lora takes only rank and alpha")
        return self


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


class DraftRecipe(_Recipe, DraftSettings):
    kind: Literal["draft"] = "draft"
    answers: Literal["target", "data"] = "target"
    prompts: int = Field(20_000, gt=1)
    max_new_tokens: int | None = Field(None, gt=1)


_KINDS: dict[str, type[SftRecipe | DraftRecipe]] = {
    "sft": SftRecipe,
    "distill": DistillRecipe,
    "draft": DraftRecipe,
    "diffusion": DiffusionRecipe,
}


def draft_settings(given: Mapping[str, Any]) -> DraftSettings:
    """From a command's options, where None is one that was not given."""
    return _validated(DraftSettings, {k: v for k, v in given.items() if v is not None}, "")


def read_recipe(path: str | Path, overrides: Sequence[str] = ()) -> SftRecipe | DraftRecipe:
    """`overrides` are `key=value` or `section.key=value`, with the value in YAML."""
    if bad := [item for item in overrides if "=" not in item]:
        raise InputError(f"{bad[0]!r} is not key=value.")
    try:
        written: Any = OmegaConf.to_container(OmegaConf.load(io.BytesIO(Path(path).read_bytes())))
        if not isinstance(written, dict):
            raise InputError(f"{path} must hold keys and values, not a list.")
        written |= {key: _beside(path, written[key]) for key in _PATH_KEYS if key in written}
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (YAMLError, OmegaConfBaseException) as error:
        raise InputError(f"{path} is not valid YAML: {_one_line(error)}") from error
    if any(item.startswith(("steps=", "epochs=")) for item in overrides):
        written |= {"steps": None, "epochs": None}  # An override of either replaces both.
    try:
        values: Any = OmegaConf.to_container(
            OmegaConf.merge(written, OmegaConf.from_dotlist([*overrides]))
        )
    except (YAMLError, OmegaConfBaseException, TypeError) as error:
        raise InputError(f"Cannot apply {' '.join(overrides)}: {_one_line(error)}") from error
    if (kind := str(values.get("kind", "sft"))) not in _KINDS:
        raise InputError(f"{path}: kind is {kind!r}. Choose one of: {', '.join(_KINDS)}.")
    return _validated(_KINDS[kind], values, f"{path}: ")


def _validated(kind: type[Section], values: Any, origin: str) -> Section:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problems = (_problem(problem, kind) for problem in error.errors())
        raise InputError(origin + " ".join(problems)) from error


def _beside(recipe: str | Path, value: Any) -> Any:
    """A path that exists beside the recipe means that one, wherever the command is run."""
    if isinstance(value, list):
        return [_beside(recipe, item) for item in value]
    folder = Path(recipe).resolve().parent
    if not isinstance(value, str) or not value:
        return value
    if (folder / value).exists():
        return str(folder / value)
    pattern = str(Path(escape(str(folder)), value))
    return pattern if glob(pattern, recursive=True) else value  # noqa: PTH207  # It may be absolute.


def _problem(error: Any, kind: type[BaseModel]) -> str:
    key = ".".join(map(str, error["loc"]))
    if error["type"] == "value_error":
        return f"{error['ctx']['error']}".rstrip(".") + "."
    if error["type"] == "missing":
        return f"The key {key} is missing."
    if error["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        known = list(kind.model_fields)
        for section, field in kind.model_fields.items():
            for part in {Lora, Quant, Shape, Settings} & {
                field.annotation,
                *get_args(field.annotation),
            }:
                known += [f"{section}.{name}" for name in part.__annotations__]
        [nearest] = get_close_matches(key.lower(), known, n=1, cutoff=0)
        return f"There is no key {key}. The nearest is {nearest}."
    return f"{key} is {error['input']!r}. {error['msg']}."


def _one_line(error: Exception) -> str:
    return " ".join(str(error).replace('in "<file>",', "at").split())
