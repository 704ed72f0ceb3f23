"""Quantization on ModelOpt, with measured quality and checkpoints that vLLM loads."""

from paceline.quant.checkpoint import Int8Linear, is_own_format, load_quantized, save_quantized
from paceline.quant.divergence import Divergence, measure_divergence
from paceline.quant.quantizers import quantize
from paceline.quant.stream import compressed_weights

__all__ = [
    "Divergence",
    "Int8Linear",
    "compressed_weights",
    "is_own_format",
    "load_quantized",
    "measure_divergence",
    "quantize",
    "save_quantized",
]
