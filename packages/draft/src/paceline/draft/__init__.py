"""Draft models for speculative decoding: training objectives and checkpoints that vLLM loads."""

from paceline.draft.acceptance import acceptance_length
from paceline.draft.block_objective import BlockObjective
from paceline.draft.checkpoint import (
    draft_from_weights,
    draft_weights,
    load_draft,
    point_draft_at,
    read_draft_config,
    save_draft,
)
from paceline.draft.config import BlockConfig, DraftConfig, Eagle3Config, Method, default_taps
from paceline.draft.dflash import DFlash, DSpark
from paceline.draft.eagle3 import Eagle3
from paceline.draft.eagle3_objective import Eagle3Objective
from paceline.draft.losses import Loss
from paceline.draft.methods import new_draft, objective_for
from paceline.draft.model import Draft
from paceline.draft.objective import DraftObjective
from paceline.draft.priming import prime
from paceline.draft.states import states_for_both, with_states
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
    "BlockConfig",
    "BlockObjective",
    "DFlash",
    "DSpark",
    "Draft",
    "DraftConfig",
    "DraftLossStats",
    "DraftObjective",
    "DraftStepPayload",
    "DraftStepState",
    "Eagle3",
    "Eagle3Config",
    "Eagle3Objective",
    "Loss",
    "Method",
    "acceptance_length",
    "default_taps",
    "draft_from_weights",
    "draft_weights",
    "frequent_tokens",
    "is_draft_parameter",
    "load_draft",
    "new_draft",
    "objective_for",
    "point_draft_at",
    "prime",
    "read_draft_config",
    "save_draft",
    "states_for_both",
    "tag_draft_parameters",
    "with_draft",
    "with_states",
]
