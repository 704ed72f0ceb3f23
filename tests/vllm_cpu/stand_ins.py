"""Plain torch in place of the CPU kernels that vLLM's CUDA wheel lacks.

Config parsing, weight loading, the model classes, scheduling, drafting, verification and the
metrics stay vLLM's own. So this shows that formats and maths agree, and nothing about speed.
"""

from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from vllm import _cpu_ops, _custom_ops
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.model_executor.layers.quantization import modelopt
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    unpack_quantized_values_into_int32,
)
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.platforms import PlatformEnum
from vllm.scalar_type import scalar_types
from vllm.v1.attention.backends import cpu_attn


class IntegerWeights(linear.MPLinearKernel):
    """Dequantizes the tensors that vLLM's loader filled, with vLLM's own unpacking."""

    @classmethod
    def get_min_capability(cls):
        return -1

    @classmethod
    def can_implement(cls, c):
        kinds = scalar_types.uint8b128, scalar_types.uint4b8
        return c.weight_type in kinds and not c.zero_points, "symmetric INT8 and INT4 only"

    def process_weights_after_loading(self, layer):
        packed, scale, _ = self._get_weight_params(layer)
        kind = self.config.weight_type
        levels = unpack_quantized_values_into_int32(packed.data, kind, packed_dim=1) - kind.bias
        self.dense = levels * scale.data.repeat_interleave(levels.shape[1] // scale.shape[1], 1)

    def apply_weights(self, layer, x, bias=None):
        return F.linear(x, self.dense, bias)


def int8_tokens(x, scale, zero_point, symmetric):
    assert (scale, symmetric) == (None, True)
    steps = x.abs().amax(-1, keepdim=True) / 127
    return (x / steps).nan_to_num().round().to(torch.int8), steps, None


def int8_product(prepared, levels, out, steps, _, __, bias):
    return out.copy_(F.linear(levels * steps, prepared.dense.T, bias))


def write_cache(key, value, key_cache, value_cache, slot_mapping, *_, **options):
    """A cache is `[block, head, place in block, size]`. A negative slot marks padding."""
    if key_cache.itemsize == 1:
        key, value = (
            (x / options[scale]).clamp(-448, 448).to(torch.float8_e4m3fn).view(key_cache.dtype)
            for x, scale in ((key, "k_scale"), (value, "v_scale"))
        )
    for row, slot in enumerate(slot_mapping[: len(key)].tolist()):
        if slot >= 0:
            block, place = divmod(slot, key_cache.shape[2])
            key_cache[block, :, place] = key[row]
            value_cache[block, :, place] = value[row]


def paged_attention(*, query, output, block_table, seq_lens, query_start_loc, scale, **options):
    assert not options["softcap"]
    window, page = options["sliding_window"], options["key_cache"].shape[2]
    for request, (first, stop) in enumerate(pairwise(query_start_loc.tolist())):
        length = int(seq_lens[request])
        pages = block_table[request, : -(-length // page)]
        keys, values = (
            options[name][pages].transpose(0, 1).flatten(1, 2)[:, :length]
            for name in ("key_cache", "value_cache")
        )
        if keys.itemsize == 1:
            keys = keys.view(torch.float8_e4m3fn).float() * options["k_scale"]
            values = values.view(torch.float8_e4m3fn).float() * options["v_scale"]
        past = length - (stop - first)
        mask = torch.ones(stop - first, length, dtype=torch.bool)
        by_request = options.get("dynamic_causal")  # for a diffusion model
        if options["causal"] if by_request is None else by_request[request]:
            mask = mask.tril(past)
        if window > 0:  # Both ways, as vLLM tells FlashAttention.
            mask = mask.triu(past - window + 1).tril(past + window - 1)
        output[first:stop] = F.scaled_dot_product_attention(
            query[first:stop].transpose(0, 1), keys, values, mask, scale=scale, enable_gqa=True
        ).transpose(0, 1)


def rotate_in_place(positions, query, key, head_size, table, is_neox):
    width = table.shape[-1]
    q, k = RotaryEmbedding.forward_static(positions, query, key, head_size, width, table, is_neox)
    query.copy_(q)
    if key is not None:
        key.copy_(k)


def experts(output, x, gate_up, down, bias, _, weights, chosen, activation, isa, weigh_input):
    assert (bias, weigh_input) == (None, False)
    activate = {"silu": F.silu, "gelu_tanh": partial(F.gelu, approximate="tanh")}[activation]
    gate, up = torch.einsum("tw,teiw->tei", x, gate_up[chosen]).chunk(2, -1)
    output.copy_(torch.einsum("tei,tewi,te->tw", activate(gate) * up, down[chosen], weights))


def keep_likeliest(logits, k, p):
    ordered = logits.sort(descending=True).values
    if k is not None:
        ordered[torch.arange(logits.shape[1]) >= k[:, None]] = -torch.inf
    kept = ordered.isfinite()
    if p is not None:
        kept &= ordered.softmax(1).cumsum(1) - ordered.softmax(1) < p[:, None]
    logits[logits < ordered.gather(1, kept.sum(1, keepdim=True) - 1)] = -torch.inf


def _rms_norm(x, weight, eps):
    """A weight with two dimensions has a row for each layer, the first dimension of `x`."""
    normed = F.rms_norm(x, x.shape[-1:], eps=eps)
    return normed * (weight[:, None, None] if weight.ndim == 2 else weight)


def install():
    linear._POSSIBLE_KERNELS[PlatformEnum.CPU] = [IntegerWeights]
    linear._POSSIBLE_FP8_KERNELS[PlatformEnum.CPU] = [linear.PerTensorTorchFp8LinearKernel]
    linear._POSSIBLE_NVFP4_KERNELS[PlatformEnum.CPU] = [linear.EmulationNvFp4LinearKernel]
    _cpu_ops.onednn_scaled_int8_quant = int8_tokens
    _cpu_ops.create_onednn_scaled_mm = lambda weight, scale, *_: SimpleNamespace(
        n=weight.shape[1], dense=weight * scale.reshape(1, -1)
    )
    _cpu_ops.onednn_scaled_mm = int8_product
    torch.ops._C.static_scaled_fp8_quant = lambda out, x, scale, _: out.copy_(
        (x / scale).clamp(-448, 448)
    )
    for config in (modelopt.ModelOptFp8Config, modelopt.ModelOptNvFp4Config):
        config.get_supported_act_dtypes = lambda _: [torch.float32]
    cpu_attn._get_attn_isa = lambda *_, **__: "vec"
    cpu_attn.CPUAttentionBackend.supports_kv_cache_dtype = lambda _: True
    _cpu_ops.cpu_attn_reshape_and_cache = write_cache
    _cpu_ops.cpu_attention_with_kv_cache = paged_attention
    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    _cpu_ops.cpu_topk_topp_exact = keep_likeliest
    torch.accelerator.synchronize = lambda *_: None
    cpu_moe.cpu_prepack_moe_weight = lambda weight, isa: weight
    cpu_moe.cpu_fused_moe = experts
    _custom_ops.rotary_embedding = rotate_in_place
    _custom_ops.rms_norm = lambda out, x, w, eps: out.copy_(_rms_norm(x, w, eps))
    torch.ops._C.init_cpu_memory_env = lambda _: None
    torch.cpu._is_amx_tile_supported = lambda: False  # AMX has kernels of its own.
