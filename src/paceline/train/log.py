"""A run's figures, in `metrics.jsonl` and for TensorBoard."""

import json
from itertools import islice
from pathlib import Path


class MetricsLog:
    """One line a step. Steps past `steps_done`, which a stopped run lost, are taken out."""

    def __init__(self, folder: Path, steps_done: int = 0) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.file = (folder / "metrics.jsonl").open("a+b", buffering=0)
        with (folder / "metrics.jsonl").open("rb") as earlier:
            kept = [line for line in islice(earlier, steps_done) if line.endswith(b"\n")]
        self.file.truncate(sum(map(len, kept)))
        self.earlier: list[dict[str, float]] = [json.loads(line) for line in kept]
        self.last = self.earlier[-1] if kept else {}
        self.board = SummaryWriter(folder / "tensorboard", purge_step=steps_done + 1, flush_secs=10)

    def write(self, step: int, figures: dict[str, float]) -> None:
        self.last = {"step": step} | figures
        self.file.write(json.dumps(self.last).encode() + b"\n")
        for name, value in figures.items():
            self.board.add_scalar(name, value, step)

    def close(self) -> None:
        self.file.close()
        self.board.close()
