"""Lets real Megatron Core, Bridge and ModelOpt's plugin run with no GPU and no Transformer Engine.

Layers, gradient buffers, the schedule, the optimizer and checkpoints stay Megatron's own.
"""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from unittest.mock import Mock

import torch
from torch.overrides import TorchFunctionMode

_ENGINE = {
    "": (),
    ".pytorch": ("Linear", "LayerNormLinear", "LayerNorm", "RMSNorm", "TransformerLayer"),
    ".pytorch.ops": ("Sequential",),
    ".pytorch.module": (),
    ".pytorch.module.linear": (),
    ".pytorch.module.layernorm_linear": (),
    ".pytorch.module.grouped_linear": ("GroupedLinear",),
}


class _OnTheHost(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        def host(value):
            named = isinstance(value, str | torch.device) and "cuda" in str(value)
            return "cpu" if named or type(value) is int else value

        options = {k: host(v) if k == "device" else v for k, v in (kwargs or {}).items()}
        if function is torch.Tensor.cuda:
            return args[0]
        if function is torch.Tensor.to:
            args = args[0], *map(host, args[1:2]), *args[2:]
        return function(*args, **options)


def _empty_layer(name):
    return type(name, (torch.nn.Module,), {})


def install():
    # Megatron decides what it can use on import, so it has to see the machine as it is.
    import megatron.core.models.gpt  # noqa: F401
    from megatron.core.extensions import transformer_engine as wrappers
    from megatron.core.tensor_parallel import random

    generator = torch.Generator()
    for name in ("synchronize", "set_device", "current_stream"):
        setattr(torch.cuda, name, Mock())
    torch.cuda.current_device = int
    torch.cuda.is_current_stream_capturing = bool
    torch.cuda.manual_seed = generator.manual_seed
    torch.cuda.get_rng_state = random._get_cuda_rng_state = lambda *_, **__: generator.get_state()
    random._set_cuda_rng_state = lambda state, *_, **__: generator.set_state(state)
    _OnTheHost().__enter__()

    # Bridge and ModelOpt import and subclass these, though the local layers never use them.
    for suffix, layers in _ENGINE.items():
        module = sys.modules[name] = ModuleType(name := f"transformer_engine{suffix}")
        vars(module).update({layer: _empty_layer(layer) for layer in layers})
        module.__spec__, module.__version__ = ModuleSpec(name, None, is_package=True), "0.0.0"
        if suffix:
            setattr(sys.modules[name.rpartition(".")[0]], name.rpartition(".")[2], module)
    for name, value in list(vars(wrappers).items()):
        if name.startswith("TE") and (isinstance(value, Mock) or "ParallelGroupedLinear" in name):
            setattr(wrappers, name, _empty_layer(name))
