"""The figures of `paceline bench`. Field names are the keys of its JSON."""

from dataclasses import asdict, dataclass
from typing import Any

from paceline.report.results import Measurement


@dataclass(frozen=True)
class Load:
    """Some prompts at one batch size. Speeds and times are medians."""

    category: str | None  # None for all together
    batch_size: int
    prompts: int
    tokens_per_second: float
    spread: float  # from the slowest run to the fastest, over the median
    by_run: list[float]
    first_token_ms: float
    inter_token_ms: float
    acceptance_length: float
    acceptance_by_position: list[float]


@dataclass(frozen=True)
class Benchmark:
    loads: list[Load]
    measurement: Measurement | None = None  # A server has no original beside it.

    def as_dict(self) -> dict[str, Any]:
        first = self.loads[0]
        figures = {
            "tokens_per_second": first.tokens_per_second,
            "speedup": None,
            "acceptance_length": first.acceptance_length,
        }
        figures |= self.measurement.as_dict() if self.measurement else {}
        return {**figures, "loads": list(map(asdict, self.loads))}

    @property
    def table(self) -> list[list[str]]:
        """As text, under a row of headings."""
        times = ["First token", "Next token"]
        return [["Prompts", "Batch", "Tokens/s", "Spread", *times, "Accepted, by position"]] + [
            [
                f"{x.category or 'all'} ({x.prompts})",
                str(x.batch_size),
                f"{x.tokens_per_second:.1f}",
                f"{x.spread:.0%}" if x.by_run[1:] else "",
                f"{x.first_token_ms:.0f} ms",
                f"{x.inter_token_ms:.1f} ms",
                " ".join(f"{rate:.0%}" for rate in x.acceptance_by_position),
            ]
            for x in self.loads
        ]
