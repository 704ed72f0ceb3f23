"""Levels as the bytes of a checkpoint. Each word holds its first level in its lowest bits.

compressed-tensors' own helpers handle any width with shifts and gathers, which is slow.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def pack_int8(levels: Tensor) -> Tensor:
    """Four to an int32, each offset by 128."""
    return F.pad(levels ^ -128, (0, -levels.shape[1] % 4)).contiguous().view(torch.int32)


def unpack_int8(packed: Tensor, columns: int) -> Tensor:
    return packed.view(torch.int8)[:, :columns] ^ -128


def _pairs(nibbles: Tensor) -> Tensor:
    return nibbles[:, ::2] | nibbles[:, 1::2] << 4


def _nibbles(pairs: Tensor) -> Tensor:
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


def pack_int4(levels: Tensor) -> Tensor:
    """Eight to an int32, each offset by 8."""
    return _pairs((levels + 8).byte()).view(torch.int32)


def unpack_int4(packed: Tensor) -> Tensor:
    return _nibbles(packed.view(torch.uint8)).view(torch.int8).sub_(8)


def pack_e2m1(levels: Tensor) -> Tensor:
    """Two to a byte, each a sign bit over the place of its magnitude."""
    size = levels.abs()
    places = torch.minimum(torch.minimum(2 * size, size + 2), size / 2 + 4)
    return _pairs(places.byte() | (levels < 0).byte() << 3)


def unpack_e2m1(packed: Tensor) -> Tensor:
    values = torch.tensor([*_E2M1, *(-value for value in _E2M1)], device=packed.device)
    return values[_nibbles(packed).int()]
