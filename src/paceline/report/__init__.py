"""What a run measured, as data and as a page."""

from paceline.report.benchmark import Benchmark, Load
from paceline.report.online import OnlineReport, Sample, write_online_report
from paceline.report.page import write_report
from paceline.report.results import (
    Attempt,
    Evaluation,
    LayerShare,
    Measurement,
    Quantization,
    Report,
    Speculation,
    Stage,
    Training,
    stage_gains,
)

__all__ = [
    "Attempt",
    "Benchmark",
    "Evaluation",
    "LayerShare",
    "Load",
    "Measurement",
    "OnlineReport",
    "Quantization",
    "Report",
    "Sample",
    "Speculation",
    "Stage",
    "Training",
    "stage_gains",
    "write_online_report",
    "write_report",
]
