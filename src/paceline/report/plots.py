"""The report's plots, as SVG."""

import io
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from paceline.report.results import Report

_BLUE, _GREY = "#2563eb", "#a8b3c4"
_STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 10,
    "svg.fonttype": "none",
}


def _speed_by_stage(axes: Axes, report: Report) -> None:
    stages = report.measurement.stages
    colours = [_GREY] * (len(stages) - 1) + [_BLUE]
    bars = axes.bar([s.name for s in stages], [s.tokens_per_second for s in stages], color=colours)
    axes.bar_label(bars, fmt="%.0f")
    axes.set(ylabel="tokens/s")


def _speed_by_length(axes: Axes, report: Report) -> None:
    measured = report.measurement
    tried = [s for s in measured.speculation if s.batch_size == measured.batch_size]
    lengths = [s.speculative_tokens for s in tried]
    colours = [_BLUE if length == measured.speculative_tokens else _GREY for length in lengths]
    bars = axes.bar(lengths, [s.tokens_per_second for s in tried], color=colours)
    axes.bar_label(bars, fmt="%.0f")
    axes.set(xlabel="tokens guessed ahead", ylabel="tokens/s", xticks=lengths)


def _acceptance(axes: Axes, report: Report) -> None:
    rates = report.measurement.speculation[-1].acceptance_by_position  # the longest run tried
    positions = range(1, len(rates) + 1)
    axes.bar_label(axes.bar(positions, rates, color=_BLUE), fmt="{:.0%}")
    axes.set(xlabel="position of the guess", ylabel="passes that accept it", xticks=positions)
    axes.set_ylim(0, 1.05)
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _kl(axes: Axes, report: Report) -> None:
    measured = report.measurement
    axes.bar(range(1, len(measured.kl_by_prompt) + 1), measured.kl_by_prompt, color=_GREY)
    axes.axhline(measured.kl, color=_BLUE, label=f"mean {measured.kl:.2g}")
    axes.set(xlabel="held-out prompt", ylabel="nats a token")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.margins(y=0.2)
    axes.legend(frameon=False, loc="upper right")


def _loss(axes: Axes, report: Report) -> None:
    assert report.training
    losses = report.training.losses
    axes.plot(range(1, len(losses) + 1), losses, color=_BLUE, linewidth=1)
    axes.set(xlabel="step", ylabel="KL from the target")
    axes.set_ylim(bottom=0)


_PLOTS: dict[str, Callable[..., None]] = {
    "Speed by stage": _speed_by_stage,
    "Speed by speculation length": _speed_by_length,
    "Acceptance by position, at the longest length": _acceptance,
    "KL from the original": _kl,
    "Draft training loss": _loss,
}


def draw(report: Report) -> dict[str, str]:
    """An `<svg>` element for each title. They hold figures and fixed labels, and no user's text."""
    wanted = {t: plot for t, plot in _PLOTS.items() if plot is not _loss or report.training}
    return {title: svg_of(partial(plot, report=report)) for title, plot in wanted.items()}


def by_step(axes: Axes, series: Mapping[str, Mapping[float, float]]) -> None:
    for label, points in series.items():
        axes.plot([*points], [*points.values()], marker=".", linewidth=1, label=label)
    axes.set(xlabel="step")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if len(series) > 1:
        axes.legend(frameon=False)


def svg_of(plot: Callable[[Axes], None]) -> str:
    with rc_context(_STYLE):
        figure, svg = Figure(figsize=(5, 3), layout="constrained"), io.StringIO()
        plot(figure.subplots())
        no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(svg, format="svg", metadata=no_metadata)
    return svg.getvalue()[svg.getvalue().index("<svg") :]
