"""The quantizing stage: from the first format to one whose KL is within the limit."""

import gc
import logging
import math
import time
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch

from paceline import quant
from paceline.pipelines.budget import Costs
from paceline.pipelines.candidate import Candidate, Verdict
from paceline.pipelines.machine import free_bytes
from paceline.pipelines.progress import Progress
from paceline.pipelines.prompts import Prompts
from paceline.pipelines.quality import Quality
from paceline.pipelines.source import Source
from paceline.pipelines.texts import Texts, first_tokens
from paceline.report import Attempt, LayerShare, Quantization
from paceline.seqpack import Example
from paceline.specdecode import compute_dtype

_COPIES = 2.5  # of the weights that the device must hold, to run the whole model at once
_JUDGED_TOKENS = {"cpu": 3072, "cuda": 16384}
_CALIBRATION_TOKENS = {"cpu": 2048, "cuda": 32768}
_FITTED_TOKENS = {"cpu": 2**15, "cuda": 2**18}  # unless more are asked for by --recover
_MOST_TOKENS = {"cpu": 2**22, "cuda": 2**26}
_FITTING_SHARE, _WRITING_SHARE = 0.7, 0.3  # of the time that is left
_DISTILLING_SHARE = 0.4  # of the time that is left, while layers may yet be kept in floats
_MOST_KEPT = 0.25  # of the quantized weights
_AIM = 0.7  # of the limit, since layers' shares are estimates
_SHOWN_LAYERS = 8
_log = logging.getLogger(__name__)


@dataclass
class Stage:
    source: Source
    quality: Quality
    device: torch.device
    costs: Costs
    deadline: float  # on `time.monotonic`'s clock
    progress: Progress
    attempts: list[Attempt] = field(default_factory=list)

    def write(
        self, prompts: Prompts | None, folder: Path, modelopt: Path | None = None
    ) -> Quantization:
        """Export the first format that meets its limit, or else the last that may be tried."""
        started, device = time.monotonic(), self.device
        needed = _COPIES * self.costs.parameters * self._itemsize
        layerwise = needed > free_bytes(device)
        texts = Texts(
            self.source, prompts, None if layerwise else device, self.costs, self.progress
        )
        affordable = 0.01 * self._left / self.costs.batched_token
        held_out = texts.held_out(int(min(max(affordable, 512), _JUDGED_TOKENS[device.type])))
        for format in self.quality.formats(device):
            limit = self.quality.limit(format)
            candidate = self._rounded(format, texts, held_out, layerwise)
            verdict = self._repair(candidate, format, texts)
            self.progress("Finding the sensitive layers")
            layers = candidate.sensitivities(rows=1 if verdict.kl <= limit else 4)
            kept = []
            if verdict.kl > limit:
                kept = quant.costliest(layers, 1 - _AIM * limit / verdict.kl, _MOST_KEPT)
            if kept and self._left > self.costs.rounding + self.costs.quantizing:
                # The other layers were fitted to make up for these ones' errors, so it starts anew.
                candidate.model = None
                candidate = self._rounded(format, texts, held_out, layerwise)
                verdict = self._fit_around(candidate, kept, texts)
            else:
                kept = []
            if verdict.kl <= limit or format is self.quality.formats(device)[-1]:
                break
            _log.warning(
                "%s has KL %.2g, over %g. Trying a safer one.", format.name, verdict.kl, limit
            )
            candidate.model = None
            gc.collect()
        with quant.layers_in_floats(candidate.model, kept):
            self._export(candidate, folder, modelopt)
        return Quantization(
            format=format.name,
            kv_cache=self.quality.kv_cache,
            kl=verdict.kl,
            kl_limit=limit,
            top1_agreement=verdict.top1_agreement,
            kl_tokens=verdict.tokens,
            original_bytes=candidate.original_bytes,
            bytes=sum(file.stat().st_size for file in folder.glob("*.safetensors")),
            attempts=self.attempts,
            sensitive_layers=[LayerShare(s.layer, s.share) for s in layers[:_SHOWN_LAYERS]],
            float_layers=kept,
            layer_by_layer=layerwise,
            seconds=time.monotonic() - started,
        )

    @property
    def _itemsize(self) -> int:
        return max(compute_dtype(self.device).itemsize, self.source.stored_dtype.itemsize)

    @property
    def _left(self) -> float:
        return max(self.deadline - time.monotonic(), 0.0)

    def _note(self, format: quant.Format, step: str, verdict: Verdict) -> Verdict:
        if not math.isfinite(verdict.kl):
            raise FloatingPointError(f"In {format.name}, the KL is {verdict.kl}.")
        self.attempts.append(Attempt(format.name, step, verdict.kl))
        return verdict

    def _rounded(
        self, format: quant.Format, texts: Texts, held_out: list[Example], layerwise: bool
    ) -> Candidate:
        scheme, tokens = self.quality.scheme(format), _CALIBRATION_TOKENS[self.device.type]
        calibration = texts.training(tokens, 0.05 * self._left) if scheme.needs_data else []
        texts.release()
        self.progress(f"Quantizing to {format.name}")
        candidate = Candidate(self.source, held_out, self.device, layerwise)
        candidate.quantize(scheme, calibration)
        return candidate

    def _repair(self, candidate: Candidate, format: quant.Format, texts: Texts) -> Verdict:
        """4 bits are always fitted. Distillation follows while the KL is over the limit."""
        began, costs, recover = time.monotonic(), self.costs, self.quality.recover
        verdict, limit = (
            self._note(format, "rounded", candidate.judge()),
            self.quality.limit(format),
        )
        if verdict.kl <= limit and format.bits == 8 and not recover:
            return verdict
        # Set aside: more verdicts, the sensitive layers, the export, and any safer format.
        ending = (5 if verdict.kl <= limit else 12) * (time.monotonic() - began) + 3 * costs.load
        last = format is self.quality.formats(self.device)[-1]
        stop = time.monotonic() + (self._left - ending) * (
            1 if last or verdict.kl <= limit else 0.7
        )

        def left() -> float:
            return max(stop - time.monotonic(), 0.0)

        wanted = left() / costs.trained_token if recover or verdict.kl > limit else 0
        tokens = min(max(wanted, self._fitted(left())), _MOST_TOKENS[self.device.type])
        examples = texts.training(int(tokens), _WRITING_SHARE * left())
        texts.release()
        fitted = first_tokens(examples, self._fitted(left()))
        candidate.fit(fitted, self.progress)
        verdict = self._note(format, "fitted", candidate.judge())
        if (recover or verdict.kl > limit) and not candidate.layerwise:
            # The fitted texts have had their errors taken out, so others teach more.
            fresh = examples[len(fitted) :]
            examples = fresh if len(fresh) > len(fitted) / 2 else examples
            share = 1 if verdict.kl <= limit else _DISTILLING_SHARE
            stop = time.monotonic() + share * left()
            verdict = candidate.distil(examples, stop, 0 if recover else limit, self.progress)
            self._note(format, "distilled", verdict)
        return verdict

    def _fitted(self, seconds: float) -> int:
        """As many tokens as the time allows, and as leave room for one layer's activations."""
        config, device = self.source.config.get_text_config(), self.device
        routed = getattr(config, "num_experts_per_tok", 0) or getattr(config, "top_k_experts", 0)
        width = (12 + 10 * (routed or 0)) * config.hidden_size + 6 * config.intermediate_size
        limits = (
            (_FITTING_SHARE * seconds - self.costs.rounding) / self.costs.fitted_token,
            0.5 * free_bytes(device) / width / self._itemsize,
            _FITTED_TOKENS[device.type] * (4 if self.quality.recover else 1),
        )
        return int(max(min(limits), _CALIBRATION_TOKENS["cpu"]))

    def _fit_around(self, candidate: Candidate, kept: list[str], texts: Texts) -> Verdict:
        examples = texts.training(self._fitted(self._left - self.costs.quantizing), 0)
        texts.release()
        with quant.layers_in_floats(candidate.model, kept):
            candidate.fit(examples, self.progress)
            step = f"fitted with {len(kept)} layers kept in floats"
            return self._note(candidate.format, step, candidate.judge())

    def _export(self, candidate: Candidate, folder: Path, modelopt: Path | None) -> None:
        told = partial(self.progress, "Exporting the target")
        self.source.save_quantized(candidate.model, folder, on_progress=told)
        if modelopt:
            self.source.save_quantized(candidate.model, modelopt, layout="modelopt")
