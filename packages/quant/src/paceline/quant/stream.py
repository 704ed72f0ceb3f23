"""A quantized model's weights, one tensor at a time, as a checkpoint holds them."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from paceline.quant.packing import pack
from paceline.quant.quantizers import INT8_MAX, quantized_layers


@torch.no_grad()
def compressed_weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield `(Hugging Face name, tensor)` in compressed-tensors' packed form.

    Tied weights come once, under their first name.
    """
    layers = quantized_layers(model)
    for name, parameter in model.named_parameters():
        owner, _, leaf = name.rpartition(".")
        if leaf != "weight" or owner not in layers:
            yield name, parameter.detach()
            continue
        quantizer = layers[owner].weight_quantizer
        scale = quantizer.amax / INT8_MAX
        levels = (quantizer(parameter.float()) / scale).round().to(torch.int8)
        yield f"{name}_packed", pack(levels)
        yield f"{name}_scale", scale.to(parameter.dtype)
        yield f"{name}_shape", torch.tensor(parameter.shape)
