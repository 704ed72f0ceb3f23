"""The trainer's side of the weight transfers, as far as one GPU and no vLLM can check it."""

import base64
import pickle
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest
import torch
from torch.multiprocessing.reductions import rebuild_cuda_tensor

from paceline.specdecode.transports import IpcTransport, NcclTransport

pytestmark = pytest.mark.gpu
# Run by the receiving process, which cannot import a test module.
READ = "[rebuild(*handle[gpu]).float().tolist() for handle in loads(handles)]"


def weights():
    return {"a": torch.randn(3, 5).bfloat16().T, "b": torch.tensor(2.0)}


def test_another_process_reads_the_weights_through_their_ipc_handles():
    sent, received = weights(), {}
    gpu = str(torch.cuda.get_device_properties(0).uuid)
    with ProcessPoolExecutor(1, get_context("spawn")) as server:

        def request(_, body):
            update = body["update_info"]
            handles = base64.b64decode(update["ipc_handles_pickled"])
            names = {"rebuild": rebuild_cuda_tensor, "loads": pickle.loads, "gpu": gpu}
            values = server.submit(eval, READ, names | {"handles": handles}).result()
            received.update(zip(update["names"], values, strict=True))

        IpcTransport().send(request, sent.items())
    assert received == {name: x.float().tolist() for name, x in sent.items()}


def test_nccl_joins_and_broadcasts_as_the_only_rank(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    transport, bodies = NcclTransport(), {}

    def request(path, body, method="POST"):
        bodies[path] = body
        return {"world_size": 0}

    transport.join(request)
    transport.send(request, weights().items())
    identity = bodies["init_weight_transfer_engine"]["init_info"]["nccl_unique_id_b64"]
    assert any(base64.b64decode(identity))
    assert bodies["update_weights"]["update_info"]["shapes"] == [[5, 3], []]
