"""What a user asks of the quantized target: its format, and how far it may be from the original."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from paceline.quant import FORMATS, Format, FormatName, Scheme
from paceline.report import Quantization
from paceline.seqpack import InputError


@dataclass(frozen=True)
class Quality:
    format: FormatName | None = None
    kv_cache: bool = False
    keep: Sequence[str] = ()
    max_kl: float | None = None
    recover: bool = False

    def __post_init__(self) -> None:
        Scheme(self.format or "int8")
        if self.max_kl is not None and not self.max_kl > 0:
            raise InputError(f"--max-kl is {self.max_kl}. It must be above zero.")
        if self.max_kl == math.inf:
            raise InputError("--max-kl must be finite. 100 lets any model pass.")

    def formats(self, device: torch.device) -> list[Format]:
        """Those to try, in order. One that the user named is never replaced."""
        if self.format:
            return [FORMATS[self.format]]
        capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)
        native = "nvfp4" if capability >= (10, 0) else "fp8" if capability >= (8, 9) else "int8"
        chain = [FORMATS[native]]
        while safer := chain[-1].safer:
            chain.append(FORMATS[safer])
        return chain

    def scheme(self, format: Format) -> Scheme:
        return Scheme(format.name, self.kv_cache, keep=tuple(self.keep))

    def limit(self, format: Format) -> float:
        return self.max_kl or format.kl_limit


def enforce_limit(result: Quantization) -> None:
    if result.kl > result.kl_limit:
        safer = FORMATS[result.format].safer
        raise InputError(
            f"In {result.format}, the KL from the original is {result.kl:.3g} nats a token, over "
            f"the limit of {result.kl_limit:g}. Raise --budget or --max-kl"
            + (f", or use --format {safer}." if safer else ".")
        )
