"""The report of a run that trained on its own answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from paceline.report.page import write_page

_PHASES = ("rollout", "reward", "reference", "train", "refit")
_PLOTS = {  # Each line's label, and its key among a step's figures.
    "Reward": {"rollouts": "reward", "held out, greedy": "eval_reward"},
    "Loss": {"": "loss"},
    "Tokens for each pass of the policy": {"": "acceptance_length"},
    "Gap between the engine's and the trainer's log-probabilities": {"": "log_prob_gap"},
    "Tokens in an answer": {"": "answer_tokens"},
    "Seconds in each phase": {phase: f"seconds/{phase}" for phase in _PHASES},
}


@dataclass(frozen=True)
class Sample:
    prompt: str
    answer: str
    reward: float | None


@dataclass(frozen=True)
class OnlineReport:
    model: str
    kind: str
    lines: Sequence[Mapping[str, float]]  # of `metrics.jsonl`
    samples: Sequence[Sample]
    serve_command: str

    def series(self, key: str) -> dict[float, float]:
        points = {0.0: self.lines[0].get(f"initial_{key}")}
        points |= {line["step"]: line.get(key) for line in self.lines}
        return {step: value for step, value in points.items() if value is not None}


def write_online_report(report: OnlineReport, folder: Path) -> None:
    from paceline.report.plots import by_step, svg_of  # Matplotlib is slow to import.

    plots = {}
    for title, keys in _PLOTS.items():
        if series := {label: found for label, key in keys.items() if (found := report.series(key))}:
            plots[title] = svg_of(partial(by_step, series=series))
    write_page("online", folder, report=report, plots=plots)
