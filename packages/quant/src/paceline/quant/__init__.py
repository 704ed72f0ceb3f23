"""Quantization on ModelOpt, with measured quality and checkpoints that vLLM loads."""

from paceline.quant.checkpoint import check_export, from_weights, load_quantized, save_quantized
from paceline.quant.description import own_format
from paceline.quant.divergence import Divergence, measure_divergence
from paceline.quant.fitting import fit
from paceline.quant.formats import FORMATS, FUSED, Format, FormatName, Scheme
from paceline.quant.grids import scaled_levels
from paceline.quant.layers import layers_in_floats
from paceline.quant.megatron import MegatronQuantPolicyWorker
from paceline.quant.quantizers import quantize
from paceline.quant.residence import layer_by_layer
from paceline.quant.sensitivity import Sensitivity, costliest, sensitivities
from paceline.quant.state import QUANTIZERS, restore_quantizers, save_quantizers
from paceline.quant.stored import StoredLinear, as_cached
from paceline.quant.stream import compressed_weights, folded_weights
from paceline.quant.training import (
    TEACHER,
    Distillation,
    freeze_floats,
    optimizer_for,
    train_all_weights,
    train_deltas,
    train_scales,
)
from paceline.quant.worker import QuantPolicyWorker

__all__ = [
    "FORMATS",
    "FUSED",
    "QUANTIZERS",
    "TEACHER",
    "Distillation",
    "Divergence",
    "Format",
    "FormatName",
    "MegatronQuantPolicyWorker",
    "QuantPolicyWorker",
    "Scheme",
    "Sensitivity",
    "StoredLinear",
    "as_cached",
    "check_export",
    "compressed_weights",
    "costliest",
    "fit",
    "folded_weights",
    "freeze_floats",
    "from_weights",
    "layer_by_layer",
    "layers_in_floats",
    "load_quantized",
    "measure_divergence",
    "optimizer_for",
    "own_format",
    "quantize",
    "restore_quantizers",
    "save_quantized",
    "save_quantizers",
    "scaled_levels",
    "sensitivities",
    "train_all_weights",
    "train_deltas",
    "train_scales",
]
