"""The contract between a loss and the loop that trains on it."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

from torch import Tensor, nn

from paceline.seqpack.batch import PackedBatch


class ObjectiveResult(NamedTuple):
    """Sums over one microbatch. The loop divides them by the count over the whole step."""

    sum_loss: Tensor
    count: Tensor  # type: ignore[assignment]  # Megatron's name, which hides tuple.count
    metrics: dict[str, Any]  # tensors, but for a draft's payload


Model = TypeVar("Model", bound=nn.Module)
Objective: TypeAlias = Callable[[Model, PackedBatch], ObjectiveResult]
