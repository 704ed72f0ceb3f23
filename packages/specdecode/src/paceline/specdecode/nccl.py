"""A bare NCCL communicator, on the library that torch loads.

vLLM's side is no torch process group, and `torch.cuda.nccl.init_rank` raises a SystemError.
"""

from ctypes import CDLL, Structure, byref, c_char_p, c_size_t, c_ubyte, c_void_p
from functools import cache
from typing import Any

import torch
from torch import Tensor

_UINT8, _FLOAT32, _SUM = 1, 7, 0  # from nccl.h


class UniqueId(Structure):
    _fields_ = (("internal", c_ubyte * 128),)


@cache
def _library() -> CDLL:
    library = CDLL("libnccl.so.2")
    library.ncclGetErrorString.restype = c_char_p
    return library


def call(name: str, *arguments: Any) -> None:
    if code := getattr(_library(), f"nccl{name}")(*arguments):
        raise RuntimeError(f"nccl{name} failed: {_library().ncclGetErrorString(code).decode()}")


class Group:
    """This process is its rank 0. The others join with `identity`."""

    def __init__(self) -> None:
        self.identity, self._handle = UniqueId(), c_void_p()
        call("GetUniqueId", byref(self.identity))

    def join(self, ranks: int) -> None:
        call("CommInitRank", byref(self._handle), ranks, self.identity, 0)
        self._run("AllReduce", torch.zeros(1, device="cuda"), _FLOAT32, _SUM)  # as vLLM's ranks do

    def broadcast(self, tensor: Tensor) -> None:
        self._run("Broadcast", tensor.reshape(-1).view(torch.uint8), _UINT8, 0)

    def _run(self, name: str, tensor: Tensor, *options: int) -> None:
        data, stream = (
            c_void_p(tensor.data_ptr()),
            c_void_p(torch.cuda.current_stream().cuda_stream),
        )
        call(name, data, data, c_size_t(tensor.numel()), *options, self._handle, stream)
