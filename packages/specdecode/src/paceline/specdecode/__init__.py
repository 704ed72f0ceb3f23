"""Generation with exact speculative decoding: in this process, or by vLLM."""

from paceline.specdecode.completion import Acceptance, Completion, Decoding
from paceline.specdecode.deployment import Deployment
from paceline.specdecode.embedded import EmbeddedEngine, compute_dtype
from paceline.specdecode.engine import Engine, check_prompts
from paceline.specdecode.extraction import Extraction
from paceline.specdecode.families import check_supported, takes_draft
from paceline.specdecode.head_copy import QuantizedHead, quantized_lm_head_copy
from paceline.specdecode.launching import launched, missing_for_vllm
from paceline.specdecode.pairing import Problem, damage, mismatches
from paceline.specdecode.product import runs_natively
from paceline.specdecode.sharing import (
    get_target_lm_head,
    maybe_share_target_embed,
    share_target_lm_head,
)
from paceline.specdecode.transports import IpcTransport, NcclTransport, Transport
from paceline.specdecode.vllm_engine import VllmEngine
from paceline.specdecode.vllm_server import VllmServer

__all__ = [
    "Acceptance",
    "Completion",
    "Decoding",
    "Deployment",
    "EmbeddedEngine",
    "Engine",
    "Extraction",
    "IpcTransport",
    "NcclTransport",
    "Problem",
    "QuantizedHead",
    "Transport",
    "VllmEngine",
    "VllmServer",
    "check_prompts",
    "check_supported",
    "compute_dtype",
    "damage",
    "get_target_lm_head",
    "launched",
    "maybe_share_target_embed",
    "mismatches",
    "missing_for_vllm",
    "quantized_lm_head_copy",
    "runs_natively",
    "share_target_lm_head",
    "takes_draft",
]
