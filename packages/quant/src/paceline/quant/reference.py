"""The original model, got from the quantized one by switching its quantizers off."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from paceline.quant.layers import switched_off, tensor_quantizers


def own_state(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and saved buffers, without the quantizers' and without any `_extra_state`."""
    inside = {
        id(x)
        for q in tensor_quantizers(model).values()
        for x in q.state_dict(keep_vars=True).values()
    }
    named = {**dict(model.named_parameters()), **dict(model.named_buffers())}
    saved = model.state_dict().keys()
    return {name: x for name, x in named.items() if name in saved and id(x) not in inside}


class Reference:
    """Keeps today's values of the tensors that will change, on `device` or beside them."""

    def __init__(
        self, model: nn.Module, names: Iterable[str], device: torch.device | str | None = None
    ) -> None:
        state = own_state(model)
        self.model: Any = model
        self.values = [(state[n], state[n].detach().to(device, copy=True)) for n in names]

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Values are copied in place, since Megatron's parameters are views of its buffers."""
        held = []
        try:
            for tensor, value in self.values:
                held.append((tensor, tensor.detach().to(value.device, copy=True)))
                tensor.data.copy_(value)
            with switched_off(tensor_quantizers(self.model).values()):
                yield
        finally:
            for tensor, value in held:
                tensor.data.copy_(value)
