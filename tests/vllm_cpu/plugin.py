"""A vLLM plugin: the stand-ins, settings that suit them, and refits between CPU processes."""

from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace

import stand_ins
import torch
from safetensors.torch import load_file
from settings import ARGUMENTS
from vllm.distributed.weight_transfer import base, factory, inproc_engine
from vllm.engine.arg_utils import EngineArgs


@dataclass
class _File(base.WeightTransferUpdateInfo):
    path: str


class FileTransfer(inproc_engine.InprocWeightTransferEngine):
    update_info_cls = _File
    __init__ = base.WeightTransferEngine.__init__  # It does not insist on one process.

    def receive_weights(self, update_info):
        super().receive_weights(SimpleNamespace(weights=load_file(update_info.path).items()))


def _without_streams():
    """The connector that writes hidden states copies them on a CUDA stream, to pinned memory."""
    from vllm.distributed.kv_transfer.kv_connector.v1 import example_hidden_states_connector

    class Done:
        record = synchronize = wait_event = lambda *_: None
        query = lambda _: True  # noqa: E731

    cuda = SimpleNamespace(Stream=Done, Event=Done, stream=nullcontext)
    own = {"cuda": cuda, "empty_like": lambda x, **_: torch.empty_like(x)}
    example_hidden_states_connector.torch = SimpleNamespace(**vars(torch) | own)


@cache
def register():
    stand_ins.install()
    _without_streams()
    factory.WeightTransferEngineFactory.register_engine("files", FileTransfer)
    create = EngineArgs.create_engine_config

    def for_the_cpu(self, *arguments, **options):
        vars(self).update(ARGUMENTS, max_model_len=self.max_model_len or 512)
        self.kernel_config.enable_jit_warmup = False
        return create(self, *arguments, **options)

    EngineArgs.create_engine_config = for_the_cpu
