"""What a run measured, as data and as a page."""

from paceline.report.page import write_report
from paceline.report.results import (
    Evaluation,
    Measurement,
    Report,
    Speculation,
    Stage,
    Training,
    stage_gains,
)

__all__ = [
    "Evaluation",
    "Measurement",
    "Report",
    "Speculation",
    "Stage",
    "Training",
    "stage_gains",
    "write_report",
]
