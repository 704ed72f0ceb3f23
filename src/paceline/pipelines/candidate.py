"""The target in one format: quantizing it, judging it, and the ways to bring its KL down."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from paceline import quant
from paceline import train as loop
from paceline.pipelines.feeding import seeded_steps
from paceline.pipelines.progress import Progress
from paceline.pipelines.source import Source
from paceline.seqpack import Example, PackedBatch, collate, final_states, plan
from paceline.specdecode import compute_dtype

ROW_TOKENS = {"cpu": 1024, "cuda": 4096}
_MOST_EPOCHS, _EVALUATIONS = 3, 4
_RANK = 16
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Verdict:
    kl: float
    top1_agreement: float
    tokens: int


def packed_rows(
    examples: Sequence[Example], device: torch.device, seed: int = 0
) -> Iterator[list[int]]:
    lengths = [len(example) for example in examples]
    capacity = max(ROW_TOKENS[device.type], *lengths)
    return iter(plan(lengths, capacity, seed=seed).bins())


def packed(examples: Sequence[Example], device: torch.device) -> list[PackedBatch]:
    rows = packed_rows(examples, device) if examples else ()
    return [collate([examples[item] for item in row], device) for row in rows]


class Candidate:
    """With `layerwise`, the device holds one decoder layer at a time, and it cannot distil."""

    def __init__(
        self, source: Source, held_out: Sequence[Example], device: torch.device, layerwise: bool
    ) -> None:
        self.model: Any = source.load()
        self.device, self.layerwise, self.stored_dtype = device, layerwise, self.model.dtype
        self.original_bytes = sum(parameter.nbytes for parameter in self.model.parameters())
        if not layerwise:  # Only ever widened, so that the export has the original's floats.
            self.model.to(device, torch.float32 if device.type == "cpu" else None)
        with self._running(), torch.no_grad():
            self.held_out = [
                replace(batch, features={quant.TEACHER: final_states(self.model, batch)})
                for batch in packed(held_out, device)
            ]

    def _running(self) -> AbstractContextManager[None]:
        if not self.layerwise:
            return nullcontext()
        return quant.layer_by_layer(self.model, self.device, compute_dtype(self.device))

    def quantize(self, scheme: quant.Scheme, examples: Sequence[Example]) -> None:
        self.format = quant.FORMATS[scheme.format]
        with self._running():
            quant.quantize(self.model, scheme, packed(examples, self.device), self.stored_dtype)

    @torch.no_grad()
    def judge(self) -> Verdict:
        with (
            self._running(),
            loop.mixed_precision(self.device) if self._training else nullcontext(),
        ):
            results = list(map(partial(quant.Distillation(self.model), self.model), self.held_out))
        tokens = int(sum(result.count for result in results))
        kl = sum(float(result.sum_loss) for result in results) / tokens
        agreed = sum(int(result.metrics["top1_agreement"]) for result in results)
        return Verdict(max(kl, 0.0), agreed / tokens, tokens)

    @property
    def _training(self) -> bool:
        return any(parameter.requires_grad for parameter in self.model.parameters())

    def sensitivities(self, rows: int) -> list[quant.Sensitivity]:
        with self._running():
            objective = quant.Distillation(self.model)
            return quant.sensitivities(self.model, objective, self.held_out[:rows])

    def fit(self, examples: Sequence[Example], progress: Progress) -> None:
        stage = f"Fitting the layers to {sum(map(len, examples)):,} tokens"
        progress(stage, 0)
        with self._running():
            quant.fit(self.model, collate(examples, self.device), partial(progress, stage))

    def distil(
        self, examples: Sequence[Example], deadline: float, enough: float, progress: Progress
    ) -> Verdict:
        """Train until `deadline`, or until the KL is `enough`. Keep the best that was seen."""
        model, device, started = self.model, self.device, time.monotonic()
        with self._trainable() as trained:
            best, weights = self.judge(), [weight.detach().clone() for weight in trained]
            judging, judged = time.monotonic() - started, 1
            rows = partial(packed_rows, examples, device)
            batches = (
                [collate([examples[item] for item in row], device) for row in step]
                for step in seeded_steps(rows, 0, 1, 0)
            )
            seconds = max(deadline - time.monotonic() - judging, 1e-3)
            schedule = loop.Schedule(_MOST_EPOCHS * len(list(rows())), seconds, warmup_steps=4)
            objective, optimizer = quant.Distillation(model), quant.optimizer_for(model)
            steps = loop.train(model, objective, batches, [optimizer], schedule)
            while best.kl > enough:
                try:
                    step = next(steps, None)
                except (torch.OutOfMemoryError, FloatingPointError) as error:
                    _log.warning("Distillation stopped, and keeps its best: %s", str(error)[:80])
                    break
                if step is None or (enough and step.progress >= judged / _EVALUATIONS):
                    judged += 1
                    if (verdict := self.judge()).kl < best.kl:
                        best, weights = verdict, [weight.detach().clone() for weight in trained]
                if step is None:
                    break
                progress("Distilling", step.progress, f"step {step.step:,}, KL {step.loss:.3f}")
            for weight, value in zip(trained, weights, strict=True):
                weight.data.copy_(value)
        return self.judge()

    @contextmanager
    def _trainable(self) -> Iterator[list[torch.Tensor]]:
        """Afterwards the model is frozen, with its norms as the checkpoint will round them."""
        own = [(parameter, parameter.dtype) for parameter in self.model.parameters()]
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            torch.manual_seed(0)
            quant.train_scales(self.model)
            if self.format.span:  # Its scales are too coarse to learn.
                quant.train_deltas(self.model, _RANK)
            # transformers stacks each layer's quantized experts, and would keep them all.
            if experts := any(parameter.ndim == 3 for parameter, _ in own):
                self.model.train().activation_checkpointing_enable({"use_reentrant": False})
            yield [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        if experts:
            self.model.eval().activation_checkpointing_disable()
        for parameter, dtype in own:
            if parameter.requires_grad:
                parameter.data = parameter.data.to(self.stored_dtype).to(dtype)
        self.model.requires_grad_(False).zero_grad()
