"""The float weights that best give the original's outputs from the quantized model's inputs."""

from typing import NamedTuple

import torch
from torch import Tensor

from paceline.quant.feedback import damped

_CHUNK = 2048  # tokens
_RIDGE = 0.05


class Inputs(NamedTuple):
    """Each has a row for each token."""

    student: Tensor  # as the product will read them, rounded if the format rounds them
    teacher: Tensor
    gap: Tensor | None  # how far the residual stream, which the layer adds to, has drifted
    weights: Tensor  # [tokens, 1], the square root of how much each token counts


def regress(weight: Tensor, inputs: Inputs) -> tuple[Tensor, Tensor]:
    """Return float32 `weight`, corrected for the errors of the layers before, and the Hessian.

    The errors are far larger than the part of them that a layer can undo, so a plain regression
    would mostly fit noise. Each half of the tokens gives a correction, and only as much is kept
    as the two agree on.
    """
    (tokens, width), direct = inputs.student.shape, inputs.gap is not None
    hessian = weight.new_zeros(width, width)
    halves = weight.new_zeros(2, len(weight) if direct else width, width)
    size = min(_CHUNK, -(-tokens // 2))
    for index, start in enumerate(range(0, tokens, size)):
        rows = slice(start, start + size)
        x = inputs.student[rows] * inputs.weights[rows]
        error = (inputs.teacher[rows] * inputs.weights[rows]).sub_(x)
        if inputs.gap is not None:
            error = (inputs.gap[rows] * inputs.weights[rows]).addmm_(error, weight.T)
        for edge in range(0, width, 256):  # Only the lower triangle is needed.
            hessian[edge : edge + 256, : edge + 256].addmm_(
                x[:, edge:][:, :256].T, x[:, : edge + 256]
            )
        halves[index % 2].addmm_(error.T, x)
    hessian = hessian.tril() + hessian.tril(-1).T
    factor = torch.linalg.cholesky(damped(hessian, _RIDGE))
    first, second = torch.linalg.solve_triangular(
        factor.T, halves if direct else weight @ halves, upper=True, left=False
    )
    both = first + second
    agreed = (4 * (first * second).sum() / (both.square().sum() + 1e-30)).clamp(0, 1)
    correction = torch.linalg.solve_triangular(factor, both * agreed, upper=False, left=False)
    return weight + correction, damped(hessian)
