"""Keeping less for the backward pass, by redoing the cheapest operations."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

# Each of these saves all its inputs for its own gradient, so its output need not be saved too.
_REDO: dict[str, Callable[[Any], Tensor]] = {
    "MulBackward0": lambda node: node._saved_self * node._saved_other,
    "SiluBackward0": lambda node: F.silu(node._saved_self),
    "GeluBackward0": lambda node: F.gelu(node._saved_self, approximate=node._saved_approximate),
}


def recomputing_pointwise() -> saved_tensors_hooks:
    """In this context, products and activations are made again in backward, and not stored.

    They are nearly half of what a layer with RMS norms and a gated MLP stores. So is a tensor that
    has a `redo` attribute, which makes it again. Do not put this around activation checkpointing,
    whose saved tensors can be read only once.
    """
    return saved_tensors_hooks(_pack, _unpack)


def _pack(tensor: Tensor) -> Callable[[], Tensor]:
    whole = tensor if tensor._base is None else tensor._base
    node, again = whole.grad_fn, getattr(whole, "redo", None)
    redo = _REDO.get(type(node).__name__)
    # An input is saved only if the other one needs a gradient.
    if redo and node is not None and all(source for source, _ in node.next_functions):
        again = partial(redo, node)
    if again and not whole._version and whole.is_contiguous():
        layout = tensor.shape, tensor.stride(), tensor.storage_offset()
        return lambda: again().contiguous().as_strided(*layout)
    kept = tensor.detach()
    return lambda: kept


@torch.no_grad()
def _unpack(restore: Callable[[], Tensor]) -> Tensor:
    return restore()
