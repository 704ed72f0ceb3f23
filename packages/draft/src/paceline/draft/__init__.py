"""Draft models for speculative decoding: training objectives and checkpoints that vLLM loads."""

from paceline.draft.checkpoint import load_draft, save_draft
from paceline.draft.config import Eagle3Config, default_taps
from paceline.draft.eagle3 import Eagle3
from paceline.draft.objective import Eagle3Objective
from paceline.draft.priming import prime_copying
from paceline.draft.step_state import (
    DRAFT_LOSS_METRIC_KEY,
    DRAFT_METRIC_PREFIX,
    DRAFT_STEP_PAYLOAD_KEY,
    DraftLossStats,
    DraftStepPayload,
    DraftStepState,
    is_draft_parameter,
    tag_draft_parameters,
    with_draft,
)
from paceline.draft.vocabulary import frequent_tokens

__all__ = [
    "DRAFT_LOSS_METRIC_KEY",
    "DRAFT_METRIC_PREFIX",
    "DRAFT_STEP_PAYLOAD_KEY",
    "DraftLossStats",
    "DraftStepPayload",
    "DraftStepState",
    "Eagle3",
    "Eagle3Config",
    "Eagle3Objective",
    "default_taps",
    "frequent_tokens",
    "is_draft_parameter",
    "load_draft",
    "prime_copying",
    "save_draft",
    "tag_draft_parameters",
    "with_draft",
]
