"""Reading a recipe from YAML."""

import io
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from glob import escape, glob
from pathlib import Path
from typing import Any, TypeVar, get_args

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import BaseModel, ValidationError
from yaml import YAMLError

from paceline.diffusion import Settings
from paceline.pipelines.recipe import (
    DiffusionRecipe,
    DistillRecipe,
    DraftRecipe,
    DraftSettings,
    GrpoRecipe,
    OnlineDistillRecipe,
    Recipe,
    SftRecipe,
)
from paceline.seqpack import InputError

Section = TypeVar("Section", bound=BaseModel)
_PATH_KEYS = ("model", "data", "eval_data", "start", "teacher")
_KINDS: dict[str, type[Recipe]] = {
    "sft": SftRecipe,
    "distill": DistillRecipe,
    "grpo": GrpoRecipe,
    "draft": DraftRecipe,
    "diffusion": DiffusionRecipe,
}


def draft_settings(given: Mapping[str, Any]) -> DraftSettings:
    """From a command's options, where None is one that was not given."""
    return _validated(DraftSettings, {k: v for k, v in given.items() if v is not None}, "")


def read_recipe(path: str | Path, overrides: Sequence[str] = ()) -> Recipe:
    """`overrides` are `key=value` or `section.key=value`, with the value in YAML."""
    if bad := [item for item in overrides if "=" not in item]:
        raise InputError(f"{bad[0]!r} is not key=value.")
    try:
        written: Any = OmegaConf.to_container(OmegaConf.load(io.BytesIO(Path(path).read_bytes())))
        if not isinstance(written, dict):
            raise InputError(f"{path} must hold keys and values, not a list.")
        written = _with_paths(path, written)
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
    samples = kind == "distill" and values.keys() & {"rollout", "teacher"}
    return _validated(OnlineDistillRecipe if samples else _KINDS[kind], values, f"{path}: ")


def _validated(kind: type[Section], values: Any, origin: str) -> Section:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problems = (_problem(problem, kind) for problem in error.errors())
        raise InputError(origin + " ".join(problems)) from error


def _with_paths(recipe: str | Path, section: dict[str, Any]) -> dict[str, Any]:
    def function(reward: Any) -> Any:
        if isinstance(reward, dict) and "function" in reward:
            return reward | {"function": function(reward["function"])}
        file, _, name = str(reward).rpartition(":")
        return f"{_beside(recipe, file)}:{name}" if file.endswith(".py") else reward

    found = {key: _beside(recipe, section[key]) for key in _PATH_KEYS if key in section}
    if isinstance(draft := section.get("draft"), dict):
        found["draft"] = _with_paths(recipe, draft)
    if rewards := section.get("rewards"):
        found["rewards"] = list(map(function, rewards if isinstance(rewards, list) else [rewards]))
    return section | found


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
            for part in _sections(field.annotation):
                names = getattr(part, "model_fields", part.__annotations__)
                known += [f"{section}.{name}" for name in names]
        [nearest] = get_close_matches(key.lower(), known, n=1, cutoff=0)
        return f"There is no key {key}. The nearest is {nearest}."
    return f"{key} is {error['input']!r}. {error['msg']}."


def _sections(annotation: Any) -> list[Any]:
    parts = annotation, *get_args(annotation)
    return [x for x in parts if x is Settings or hasattr(x, "model_fields")]


def _one_line(error: Exception) -> str:
    return " ".join(str(error).replace('in "<file>",', "at").split())
