"""Rounding a matrix so that later columns make up for earlier ones (GPTQ, 2210.17323).

Each group of columns is rounded under several scales at once, and each row keeps the one that
cost it least. Leading dimensions are separate problems, such as experts.
"""

import torch
from torch import Tensor

from paceline.quant.grids import E2M1, FP8, INT4
from paceline.quant.weights import Rounding

_DAMPING = 0.02
_BLOCK = 64  # columns between updates of the rest, where a row has one scale


def damped(hessian: Tensor, share: float = _DAMPING) -> Tensor:
    """A few channels are thousands of times the rest, so the diagonal's mean would swamp those."""
    diagonal = hessian.diagonal(dim1=-2, dim2=-1)
    floor = diagonal.median(-1, keepdim=True).values + 1e-6 * diagonal.mean(-1, keepdim=True)
    return hessian + torch.diag_embed(share * (diagonal + floor) + 1e-20)


def _candidates(block: Tensor, rounding: Rounding, unit: Tensor | None) -> Tensor:
    """Scales `[..., choices, out]` for `block[..., size, out]`."""
    if rounding.format.weights is INT4:
        # There is a level -8 and no +8, so a scale's sign turns the largest weight that way.
        peak = block.gather(-2, block.abs().argmax(-2, keepdim=True))
        return rounding.storable(peak / -torch.linspace(7, 10.2, 12, device=block.device)[:, None])
    assert unit is not None
    plain = (block.abs().amax(-2, keepdim=True) / (E2M1.top * unit)).clamp(max=448).to(FP8)
    steps = torch.arange(-2, 7, device=block.device)[:, None]  # through E4M3's next values
    return (plain.view(torch.uint8) + steps).clamp(1, 126).byte().view(FP8).float() * unit


def _order(diagonal: Tensor, group: int) -> Tensor:
    """The columns that matter most go first, with each group's kept together."""
    groups = diagonal.unflatten(-1, (-1, group or diagonal.shape[-1]))
    first = groups.mean(-1, keepdim=True).argsort(-2, descending=True)
    within = groups.take_along_dim(first, -2).argsort(-1, descending=True)
    return (first * groups.shape[-1] + within).flatten(-2)


def round_with_feedback(
    weight: Tensor, hessian: Tensor, rounding: Rounding, unit: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Codes `[..., out, in]` and scales `[..., out, groups, 1]` for float32 `weight`.

    `hessian[..., in, in]` is damped, and `unit` is `[..., 1, 1]`.
    """
    grid, size = rounding.format.weights, rounding.group or _BLOCK
    order = _order(hessian.diagonal(dim1=-2, dim2=-1), rounding.group)[..., None]
    # With H = U D U^T and U unit upper triangular, column j aims at w_j + sum_i (w_i - q_i) U_ij.
    backwards = order.flip(-2)
    factor = torch.linalg.cholesky(
        hessian.take_along_dim(backwards, -2).take_along_dim(backwards.mT, -1)
    ).flip(-2, -1)
    pivots = factor.diagonal(dim1=-2, dim2=-1)[..., None, :].clone()
    pull, costs = factor.div_(pivots).mT, pivots.square()
    columns = weight.mT.take_along_dim(order, -2).contiguous()  # [..., in, out]
    misses, steps, scales = torch.empty_like(columns), torch.empty_like(columns), []
    if not rounding.group:
        scales = [rounding.plain_scales(weight[..., None, :], _trailing(unit))[..., 0].mT]
    for start in range(0, columns.shape[-2], size):
        part = slice(start, start + size)
        own = columns[..., part, :]
        aims = own + pull[..., part, :start] @ misses[..., :start, :]
        choices = _candidates(aims, rounding, unit) if rounding.group else scales[0]
        tried = aims.new_empty(2, *aims.shape[:-1], *choices.shape[-2:])
        (missed, aimed), errors = tried, torch.zeros_like(choices)
        for i in range(own.shape[-2]):
            row = slice(start + i, start + i + 1)
            earlier = pull[..., row, start : start + i] @ missed[..., :i, :, :].flatten(-2)
            aim = earlier.view(choices.shape).add_(aims[..., i : i + 1, :])
            level = grid.snap(torch.div(aim, choices, out=aimed[..., i, :, :])).mul_(choices)
            torch.sub(own[..., i : i + 1, :], level, out=missed[..., i, :, :])
            errors.addcmul_(aim.sub_(level).square_(), costs[..., row])
        best = errors.min(-2, keepdim=True).indices
        picked = tried.take_along_dim(best[None, ..., None, :, :], -2)[..., 0, :]
        misses[..., part, :], steps[..., part, :] = picked
        if rounding.group:
            scales.append(choices.gather(-2, best))
    levels = grid.snap(steps)
    codes = levels * grid.fineness
    if grid.fineness > 1:  # Truncating keeps a code on its level's side of a boundary.
        codes = codes.add_(((steps - levels) * grid.fineness).trunc_()).clamp_(-128, 127)
    places = order[..., :: rounding.group or order.shape[-2], :].argsort(-2)
    codes = codes.take_along_dim(order.argsort(-2), -2).mT.to(grid.dtype)
    return codes.contiguous(), torch.cat(scales, -2).take_along_dim(places, -2).mT[..., None]


def _trailing(unit: Tensor | None) -> Tensor | None:
    return None if unit is None else unit[..., None]
