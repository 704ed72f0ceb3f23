"""`paceline doctor`."""

import platform
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from paceline.pipelines.finding import draft_folder
from paceline.pipelines.machine import available_device, describe, free_bytes, has_compiler
from paceline.pipelines.output import Optimized
from paceline.pipelines.source import Source
from paceline.quant import FORMATS
from paceline.seqpack import InputError
from paceline.specdecode import Problem, damage, mismatches, missing_for_vllm, runs_natively

_PACKAGES = ("paceline", "torch", "transformers", "nvidia-modelopt", "vllm", "megatron-core")


@dataclass(frozen=True)
class Diagnosis:
    facts: dict[str, str]
    problems: list[Problem]

    @property
    def ok(self) -> bool:
        return not any(problem.fatal for problem in self.problems)


def doctor(
    folder: str | Path | None = None,
    *,
    target: str | Path | None = None,
    draft: str | Path | None = None,
) -> Diagnosis:
    """Check a result, or a target and a draft, or else the machine."""
    if folder is not None:
        result = Optimized.open(folder)
        own = result.deployment
        target = target or own.target
        draft = draft or (own.draft if own.most_guesses or result.draft.exists() else None)
    if target is None and draft is not None:
        raise InputError("--draft needs a target to be checked against. Give DIR or --target.")
    if target is None:
        return _machine()
    facts = {"target": str(target), "draft": str(draft or "none")}
    return Diagnosis(facts, list(_pair(target, draft)))


def _machine() -> Diagnosis:
    device = available_device()
    facts = {
        "device": describe(device),
        "free memory": f"{free_bytes(device) / 1e9:.1f} GB",
        "native formats": ", ".join(n for n, f in FORMATS.items() if runs_natively(f, device)),
        "python": platform.python_version(),
    }
    for name in _PACKAGES:
        facts[name] = "not installed"
        with suppress(PackageNotFoundError):
            facts[name] = version(name)
    problems = [Problem(message, fatal=False) for message in missing_for_vllm()]
    if not has_compiler():
        message = "The engine compiles with g++ and Python's headers. Install g++ and python3-dev."
        problems.append(Problem(message, fatal=device.type == "cuda"))
    return Diagnosis(facts, problems)


def _pair(target: str | Path, draft: str | Path | None) -> Iterator[Problem]:
    try:
        source = Source.open(target)
    except InputError as error:
        yield Problem(str(error))
        return
    if source.base:
        yield Problem(
            f"{target} is an adapter. `paceline optimize` merges it into its base.", False
        )
    elif Path(source.name).is_dir():
        yield from damage(Path(source.name))
    tokens, rows = len(source.tokenizer), source.config.get_text_config().vocab_size
    if tokens > rows:
        yield Problem(
            f"The tokenizer has {tokens:,} tokens, and the model {rows:,}. Resize the model's "
            "embeddings, or restore its tokenizer.",
            fatal=False,  # Gemma 3's text models have an image token that they never read.
        )
    try:
        source.for_engine()
    except InputError as error:  # vLLM may serve it all the same.
        yield Problem(str(error), fatal=False)
    try:
        yield from mismatches(source.config, draft_folder(draft)) if draft else ()
    except InputError as error:
        yield Problem(str(error))
