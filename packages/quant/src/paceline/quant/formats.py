"""The five formats, and a user's choice among them."""

from dataclasses import dataclass
from typing import Literal

from paceline.quant.grids import E2M1, E4M3, FP8_MAX, INT4, INT8, Grid
from paceline.seqpack import InputError

FormatName = Literal["int8", "w8a8", "int4", "fp8", "nvfp4"]

# vLLM multiplies each of these as one matrix, so its members are quantized alike.
FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
GROUP_SIZES = (128, 64, 32)  # those that vLLM's INT4 kernels take


@dataclass(frozen=True)
class Format:
    name: FormatName
    label: str
    bits: int
    weights: Grid
    activations: Grid | None
    safer: FormatName | None
    span: float | None = None  # A tensor's range is this many of its unit, where it has one.
    smoothing: float = 0.0  # how much of the activations' unevenness moves into the weights

    @property
    def kl_limit(self) -> float:
        """In nats a token."""
        return 0.02 if self.bits == 8 else 0.1


FORMATS: dict[str, Format] = {
    format.name: format
    for format in (
        Format("int8", "INT8 weights", 8, INT8, None, None),
        Format("w8a8", "INT8 weights and activations", 8, INT8, INT8, "int8", smoothing=0.5),
        Format("int4", "INT4 weights", 4, INT4, None, "int8"),
        Format("fp8", "FP8", 8, E4M3, E4M3, "int8", FP8_MAX),
        Format("nvfp4", "NVFP4", 4, E2M1, E2M1, "fp8", FP8_MAX * E2M1.top, 0.3),
    )
}


@dataclass(frozen=True)
class Scheme:
    """`keep` has patterns, as in `*.layers.0.*`, of linear layers that stay in floats.

    `group_size` is INT4's: by default the largest that divides every layer's width.
    """

    format: FormatName = "int8"
    kv_cache: bool = False
    group_size: int | None = None
    keep: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.format not in FORMATS:
            raise InputError(f"The format is {self.format!r}. Choose one of: {', '.join(FORMATS)}.")
        if self.group_size is not None and self.format != "int4":
            raise InputError(f"A group size is for int4, not {self.format}.")
        if self.group_size not in (None, *GROUP_SIZES):
            raise InputError(f"The group size is {self.group_size}. vLLM takes {GROUP_SIZES}.")

    @property
    def needs_data(self) -> bool:
        return self.kv_cache or FORMATS[self.format].activations is not None
