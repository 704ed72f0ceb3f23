"""Prompts and examples in, packed batches out, with chunked losses over a linear head."""

from paceline.seqpack.batch import Example, PackedBatch, collate
from paceline.seqpack.errors import InputError
from paceline.seqpack.losses import linear_kl
from paceline.seqpack.objective import Objective, ObjectiveResult
from paceline.seqpack.planning import Plan, plan
from paceline.seqpack.prompts import Prompt, read_prompts

__all__ = [
    "Example",
    "InputError",
    "Objective",
    "ObjectiveResult",
    "PackedBatch",
    "Plan",
    "Prompt",
    "collate",
    "linear_kl",
    "plan",
    "read_prompts",
]
