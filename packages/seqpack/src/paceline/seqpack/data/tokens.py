"""A sample as token ids, and rows that already hold them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline.seqpack.batch import IGNORED
from paceline.seqpack.data.messages import structured
from paceline.seqpack.errors import InputError

MASKS = (
    "loss_mask",
    "assistant_masks",
    "completion_mask",
)  # A token must be in each.


@dataclass(frozen=True)
class Tokens:
    ids: NDArray[np.int64]
    mask: NDArray[np.bool_]
    origin: str
    is_text: bool  # Any piece of it is a sample too.


def tokens_of(row: Mapping[str, Any], origin: str) -> Tokens:
    """Token ids, without the padding that an `attention_mask` shows."""

    def column(name: str) -> NDArray[np.int64]:
        try:
            values = np.asarray(structured(row[name], name, origin))
        except ValueError:
            values = np.empty(0)
        if values.ndim != 1 or values.dtype.kind not in "iub":
            raise InputError(f"{origin}: {name} must be a flat list of whole numbers.")
        return values.astype(np.int64)

    ids = column("input_ids")
    given = {name: column(name) for name in ("labels", "attention_mask", *MASKS) if name in row}
    for name, values in given.items():
        if len(values) != len(ids):
            raise InputError(f"{origin} has {len(ids)} input_ids, but {len(values)} in {name}.")
    labels, ones = given.get("labels", ids), np.ones_like(ids)
    if ((labels != ids) & (labels != IGNORED)).any():
        raise InputError(f"{origin}: each label must be its own token, unshifted, or {IGNORED}.")
    mask = np.all([labels != IGNORED, *(given[name] for name in MASKS if name in given)], 0)
    real = given.get("attention_mask", ones) != 0
    if not real.any():
        raise InputError(f"{origin} has no tokens but padding.")
    return Tokens(ids[real], mask[real], origin, is_text=bool(mask[real][1:].all()))
