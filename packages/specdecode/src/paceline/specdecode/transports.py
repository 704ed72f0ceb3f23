"""The trainer's side of vLLM's `nccl` and `ipc` weight transfers, on torch alone."""

import base64
import pickle
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from threading import Thread
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from paceline.specdecode.engine import Weights
from paceline.specdecode.nccl import Group

Request = Callable[..., Any]  # `VllmServer.request`
_BUCKET_BYTES = 2**28  # Each request has a cost, and so has each tensor that is held.


class Transport(Protocol):
    def join(self, request: Request) -> None:
        """Call `init_weight_transfer_engine`."""

    def send(self, request: Request, weights: Weights) -> None:
        """Call `update_weights` until they are all sent."""


def buckets(weights: Weights, device: torch.device | str) -> Iterator[dict[str, Tensor]]:
    """Copies, since a stream may reuse a tensor once the next is read."""
    bucket: dict[str, Tensor] = {}
    held = 0
    for name, tensor in weights:
        bucket[name] = tensor.detach().to(device, copy=True).contiguous()
        if (held := held + tensor.nbytes) >= _BUCKET_BYTES:
            yield bucket
            bucket, held = {}, 0
    if bucket:
        yield bucket


def described(bucket: dict[str, Tensor]) -> dict[str, Any]:
    return {
        "names": list(bucket),
        "dtype_names": [str(x.dtype).removeprefix("torch.") for x in bucket.values()],
        "shapes": [list(x.shape) for x in bucket.values()],
    }


class IpcTransport:
    """For a server on the current GPU. It reads the tensors where they are."""

    def join(self, request: Request) -> None:
        request("init_weight_transfer_engine", {"init_info": {"packed": False}})

    def send(self, request: Request, weights: Weights) -> None:
        gpu = str(torch.cuda.get_device_properties(torch.cuda.current_device()).uuid)
        for bucket in buckets(weights, "cuda"):
            handles = pickle.dumps([{gpu: reduce_tensor(x)[1]} for x in bucket.values()])
            torch.cuda.synchronize()
            update = described(bucket) | {"ipc_handles_pickled": base64.b64encode(handles).decode()}
            request("update_weights", {"update_info": update})
        torch.cuda.ipc_collect()


class NcclTransport:
    """For a server on other GPUs. The current GPU is rank 0, and broadcasts."""

    def join(self, request: Request) -> None:
        ranks = 1 + request("get_world_size", None, "GET")["world_size"]
        self.group = Group()
        identity = base64.b64encode(bytes(self.group.identity)).decode()
        info = {"nccl_unique_id_b64": identity, "packed": False}
        info |= {"rank_offset": 1, "world_size": ranks}
        with _meanwhile(partial(self.group.join, ranks)):
            request("init_weight_transfer_engine", {"init_info": info})

    def send(self, request: Request, weights: Weights) -> None:
        for bucket in buckets(weights, "cuda"):
            with _meanwhile(partial(self._broadcast, bucket)):
                request("update_weights", {"update_info": described(bucket)})

    def _broadcast(self, bucket: dict[str, Tensor]) -> None:
        for tensor in bucket.values():
            self.group.broadcast(tensor)


@contextmanager
def _meanwhile(work: Callable[[], None]) -> Iterator[None]:
    """NCCL waits for ever for a server that has refused, so a thread does the waiting."""
    torch.cuda.current_stream().synchronize()
    stream, done = torch.cuda.Stream(), Future[None]()

    def run() -> None:
        try:
            torch.cuda.set_device(stream.device)
            with stream:
                work()
            stream.synchronize()
            done.set_result(None)
        except Exception as error:
            done.set_exception(error)

    Thread(target=run, daemon=True).start()
    try:
        yield
    except Exception:
        if done.done():
            done.result()  # This side's failure is the cause.
        raise
    done.result()
