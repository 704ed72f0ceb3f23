"""Any chat data in, exact packed batches out, with chunked losses over a linear head."""

from paceline.seqpack.attention import packed_attention
from paceline.seqpack.batch import Example, PackedBatch, collate
from paceline.seqpack.collator import PackingCollator
from paceline.seqpack.data.cache import load_examples
from paceline.seqpack.data.examples import Examples, Overlong
from paceline.seqpack.data.prompts import Prompt, read_prompts, stream_prompts
from paceline.seqpack.data.rows import Rewrite
from paceline.seqpack.data.sources import Data, find_files
from paceline.seqpack.data.tokenizing import TrainOn
from paceline.seqpack.errors import InputError
from paceline.seqpack.losses import (
    LOG_FLOOR,
    Head,
    linear_cross_entropy,
    linear_divergence,
    linear_kl,
    linear_log_probs,
)
from paceline.seqpack.model_flags import ModelFlag, is_gemma_model
from paceline.seqpack.models import final_states, packing_obstacle, scoring_states, training_states
from paceline.seqpack.nemo import (
    FlashAttentionKwargs,
    get_flash_attention_kwargs,
    group_and_cat_tensors,
    pack_sequences,
    unpack_tensor,
)
from paceline.seqpack.objective import Objective, ObjectiveResult
from paceline.seqpack.planning import Plan, attention_cost, plan
from paceline.seqpack.sft import check_packed_logits, sft_objective
from paceline.seqpack.thd import ThdBatch, thd_length_multiple, to_thd

__all__ = [
    "LOG_FLOOR",
    "Data",
    "Example",
    "Examples",
    "FlashAttentionKwargs",
    "Head",
    "InputError",
    "ModelFlag",
    "Objective",
    "ObjectiveResult",
    "Overlong",
    "PackedBatch",
    "PackingCollator",
    "Plan",
    "Prompt",
    "Rewrite",
    "ThdBatch",
    "TrainOn",
    "attention_cost",
    "check_packed_logits",
    "collate",
    "final_states",
    "find_files",
    "get_flash_attention_kwargs",
    "group_and_cat_tensors",
    "is_gemma_model",
    "linear_cross_entropy",
    "linear_divergence",
    "linear_kl",
    "linear_log_probs",
    "load_examples",
    "pack_sequences",
    "packed_attention",
    "packing_obstacle",
    "plan",
    "read_prompts",
    "scoring_states",
    "sft_objective",
    "stream_prompts",
    "thd_length_multiple",
    "to_thd",
    "training_states",
    "unpack_tensor",
]
