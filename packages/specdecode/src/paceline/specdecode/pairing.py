"""What is wrong with a target and a draft from any source, found before either is run."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open
from transformers import PreTrainedConfig

from paceline.draft import read_draft_config
from paceline.draft.checkpoint import check_weights
from paceline.draft.formats import ROTARY_KEY, rotary_pair
from paceline.seqpack import InputError
from paceline.specdecode.families import MODEL_TYPES, takes_draft


@dataclass(frozen=True)
class Problem:
    message: str  # with its remedy
    fatal: bool = True


def damage(folder: Path) -> Iterator[Problem]:
    """Weight files that are missing or cut short. Only their headers are read."""
    files, index = set(folder.glob("*.safetensors")), folder / "model.safetensors.index.json"
    try:
        if index.exists():
            files = {
                folder / name for name in json.loads(index.read_bytes())["weight_map"].values()
            }
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        yield Problem(f"{index} is damaged ({error}). Copy or export it again.")
    if not files:
        yield Problem(f"{folder} has no safetensors weights. Copy or export them again.")
    for file in sorted(files):
        try:
            with safe_open(file, "pt"):
                pass
        except (OSError, SafetensorError) as error:
            yield Problem(
                f"The weights in {file} are damaged ({error}). Copy or export them again."
            )


def mismatches(target: PreTrainedConfig, draft: Path) -> Iterator[Problem]:
    """The draft's own faults, and each way in which it does not fit `target`."""
    if target.model_type in MODEL_TYPES and not takes_draft(target):
        yield Problem(
            f"vLLM gives a {target.model_type} model no trained draft. Use n-gram lookup."
        )
    try:
        config = read_draft_config(draft, target, fitting=False)
    except InputError as error:
        yield Problem(str(error))
        return
    yield from map(Problem, config.misfits(target))

    now = rotary_pair(config, target)
    trained = json.loads((draft / "config.json").read_bytes()).get(ROTARY_KEY)
    for side, then in trained.items() if isinstance(trained, dict) else ():
        if now.get(side) != then:
            yield Problem(
                f"The {side}'s rotary settings are {now.get(side)}, but the draft was trained with "
                f"{then}. Restore them, or refresh the draft with `paceline draft --start`."
            )
    if not trained and now["draft"] != now["target"]:  # Many published drafts have their own.
        yield Problem(
            f"The draft's rotary settings are {now['draft']}, and the target's {now['target']}. "
            "Unless it was trained so, copy the target's into its config.json.",
            fatal=False,
        )
    try:
        check_weights(draft, config)
    except InputError as error:
        yield Problem(str(error))


def refuse(problems: Iterator[Problem]) -> None:
    if fatal := [problem.message for problem in problems if problem.fatal]:
        raise InputError(" ".join(fatal))
