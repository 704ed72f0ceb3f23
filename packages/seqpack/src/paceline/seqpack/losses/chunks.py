"""A head's forward and backward pass, a chunk of rows at a time."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from paceline.seqpack.losses.head import Head

_CHUNK_LOGITS = {"cpu": 2**22, "cuda": 2**27}
_FEWEST_ROWS = 256  # With fewer, the time goes on reading the weight and adding to its gradient.


def chunk_size(hidden: Tensor, head: Head) -> int:
    students = hidden.shape[:-2].numel()
    most = _CHUNK_LOGITS.get(hidden.device.type, 2**22) // len(head.weight)
    return max(max(most, _FEWEST_ROWS) // students, 1)


def computing(head: Head) -> Head:
    """`head` in the dtype that autocast would multiply in, cast once for all chunks."""
    device = head.weight.device.type
    if not (torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)):
        return head
    return replace(head, weight=head.weight.detach().to(torch.get_autocast_dtype(device)))


def logit_chunks(hidden: Tensor, head: Head, most_rows: int) -> Iterator[tuple[slice, Tensor]]:
    """Yield rows of `hidden[..., rows, width]` and their logits, which the next overwrite."""
    total, vocabulary = hidden.shape[-2], len(head.weight)
    size = -(-total // -(-total // most_rows)) if total else 1  # even chunks
    # Fresh memory of this size would cost a page fault for every thousand logits.
    buffer = head.weight.new_empty(hidden.shape[:-2].numel() * size, vocabulary)
    for start in range(0, total, size):
        rows = slice(start, start + size)
        states = hidden[..., rows, :]
        logits = head.logits(states.flatten(0, -2), buffer[: states.shape[:-1].numel()])
        yield rows, logits.view(*states.shape[:-1], vocabulary)


class Gradients:
    """Gathers the gradients of the states and the head from those of each chunk's logits."""

    def __init__(self, hidden: Tensor, head: Head, needed: tuple[bool, ...] | None = None) -> None:
        self.inputs, self.head = (hidden, head.weight, head.bias), computing(head)
        needed = needed or tuple(
            torch.is_grad_enabled() and x is not None and x.requires_grad for x in self.inputs
        )
        self.sums = [
            torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32))
            if x is not None and wanted
            else None
            for x, wanted in zip(self.inputs, needed, strict=True)
        ]
        self.wanted = any(needed)

    def slope(self, logits: Tensor) -> Tensor | None:
        """The soft cap's derivative. Take it before the logits are overwritten."""
        if not (self.wanted and self.head.softcap):
            return None
        return (logits / self.head.softcap).square_().neg_().add_(1)

    def add(self, rows: slice, by_logit: Tensor, by_row: Tensor, slope: Tensor | None) -> None:
        """Take `by_logit * by_row[..., None]` as the gradient of these rows' logits."""
        by_hidden, by_weight, by_bias = self.sums
        by_logit = by_logit if slope is None else by_logit.mul_(slope)
        by_row = (by_row * self.head.scale).to(by_logit.dtype)[..., None]
        if by_bias is not None:
            by_bias += (by_logit * by_row).flatten(0, -2).sum(0)
        by_logit = by_logit.to(self.head.weight.dtype)
        if by_hidden is not None:
            by_hidden[..., rows, :] = (by_logit @ self.head.weight) * by_row
        if by_weight is not None:
            states = (self.inputs[0][..., rows, :] * by_row).flatten(0, -2).to(by_logit.dtype)
            if by_weight.dtype == by_logit.dtype:
                by_weight.addmm_(by_logit.flatten(0, -2).T, states)
            else:
                by_weight += by_logit.flatten(0, -2).T @ states

    def attach(self, loss: Tensor) -> Tensor:
        """`loss`, with what was gathered as its gradient."""
        return _Known.apply(loss, self.sums, *self.inputs) if self.wanted else loss


class _Known(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor | None], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients)
        return loss.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(None if g is None else upstream * g for g in ctx.saved_tensors)
