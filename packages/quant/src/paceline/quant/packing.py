"""compressed-tensors' packing of 8-bit levels: four to an int32, each offset by 128.

Its own helpers handle any width with shifts and gathers, which is slow on a large model.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def pack(levels: Tensor) -> Tensor:
    return F.pad(levels ^ -128, (0, -levels.shape[1] % 4)).contiguous().view(torch.int32)


def unpack(packed: Tensor, columns: int) -> Tensor:
    return packed.view(torch.int8)[:, :columns] ^ -128
