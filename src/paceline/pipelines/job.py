"""How a budgeted command begins: all that can be refused before any weight is read."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import median
from typing import Any

import torch

from paceline.pipelines.budget import Allotment, Budget, Costs
from paceline.pipelines.design import Design
from paceline.pipelines.machine import explaining_failures
from paceline.pipelines.output import Optimized, check_output, staged
from paceline.pipelines.prompts import Prompts, load_prompts
from paceline.pipelines.recipe_file import draft_settings
from paceline.pipelines.runner import EngineName, Runner
from paceline.pipelines.source import Source
from paceline.pipelines.tuning import Trial, batches_below
from paceline.report import Training
from paceline.seqpack import InputError
from paceline.specdecode import Decoding, takes_draft

_PROMPTS_A_SECOND = {"cpu": 10, "cuda": 40}  # More than can be answered, so more are not tokenized.


@dataclass(frozen=True)
class Job:
    source: Source
    design: Design | None  # None where no draft is trained
    out: Path
    overwrite: bool
    budget: Budget
    runner: Runner
    serving: Decoding  # what the speculation length is tuned for

    @classmethod
    def open(
        cls,
        model: str | Path,
        out: str | Path,
        overwrite: bool,
        template_arguments: Mapping[str, Any] | None,
        settings: Mapping[str, Any],
        budget: float | None,
        started: float | None,
        engine: EngineName = "embedded",
        concurrency: int = 1,
        temperature: float = 0.0,
        joins: bool = False,
    ) -> "Job":
        """A job that `joins` trains a draft for a target as it is."""
        out, runner, clock = Path(out).resolve(), Runner.of(engine), Budget(budget, started)
        serving = Decoding(128, temperature, batch_size=concurrency, seed=0, adaptive=False)
        lookup = settings.get("method") == "ngram" and not joins
        wanted = draft_settings({**settings, "method": None} if lookup else settings)
        if lookup and wanted.start:
            raise InputError("N-gram lookup has no draft to refresh. Leave --start out.")
        # A draft joins a target that has none, which replaces nothing.
        overwrite = overwrite or (joins and _awaits_draft(out, Path(model)))
        check_output(out, overwrite, filter(None, [model, wanted.start]))
        with clock.paused():
            source = Source.open(model).for_engine()
            lookup |= not (takes_draft(source.config) or joins or wanted.method or wanted.start)
            design = None if lookup else Design.of(wanted, source.config)
        arguments = template_arguments or _inherited(
            Path(source.name), design.start if design else None
        )
        source = replace(source, template_arguments=dict(arguments))
        return cls(source, design, out, overwrite, clock, runner, serving)

    @property
    def device(self) -> torch.device:
        return self.runner.device

    @property
    def method(self) -> str:
        return self.design.method if self.design else "ngram"

    def spare_inputs(self) -> None:
        """For a job that writes a target."""
        if any(Path(name).is_relative_to(self.out / "target") for name in self.source.inputs):
            raise InputError(f"The run would replace its own input, {self.out / 'target'}.")

    def plan(
        self, data: str | Path | None, columns: Mapping[str, str] | None, alone: bool = False
    ) -> tuple[Prompts | None, Allotment]:
        """Read the prompts, and share out the time. A draft `alone` has less to measure."""
        self.budget.settle(self.costs, refresh=not self.design or bool(self.design.start))
        prompts = self.prompts(data, columns)
        typical = median(map(len, prompts.held_out)) if prompts else 100
        rows = self.serving.batch_size + sum(batches_below(self.serving.batch_size))
        return prompts, self.budget.allot(self.costs, typical * rows, self.source.name, alone)

    def prompts(self, data: str | Path | None, columns: Mapping[str, str] | None) -> Prompts | None:
        most = int(self.budget.seconds * _PROMPTS_A_SECOND[self.device.type]) + 100
        return None if data is None else load_prompts(data, self.source, most, columns)

    @cached_property
    def costs(self) -> Costs:
        return Costs.estimate(self.source, self.device, self.runner.vllm)

    @contextmanager
    def staged(self) -> Iterator[Path]:
        explaining = explaining_failures(
            "Check that the model's weights and outputs are finite.",
            "Free it of other jobs, or use a `distill` or `draft` recipe with a lower capacity.",
        )
        with explaining, staged(self.out, self.overwrite) as folder:
            with self.budget.paused():
                self.source.download()
            yield folder

    def trial(self, prompts: Prompts, training: Training | None, time: Allotment) -> Trial:
        """EAGLE-3 can guess further than it was trained to. A block has its size."""
        most = training.guesses if training else 5
        most = max(most, 5) if self.method == "eagle3" else most
        short = (1, 3) if self.runner.vllm else range(1, 6)  # vLLM starts again for each.
        lengths = [0, *(n for n in short if n < most), most]
        smaller = batches_below(self.serving.batch_size)
        runner = replace(self.runner, compiled=time.compiled)
        return Trial(prompts.held_out, self.serving, lengths, runner, smaller).within(time)


def _awaits_draft(out: Path, model: Path) -> bool:
    return model.resolve() == (out / "target").resolve() and not (out / "draft").exists()


def _inherited(*parts: Path | None) -> Mapping[str, Any]:
    """The template's arguments in an earlier result that the target or the draft is part of."""
    for part in parts:
        if part and part.name in ("target", "draft"):
            with suppress(InputError):  # It is in a folder of another kind.
                return Optimized.open(part.parent).template_arguments
    return {}
