"""Exported = trained, in transformers and in our own loader."""

import json

import pytest
import torch
import torch.nn.functional as F
from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import quantized
import tiny
from paceline import quant
from paceline.quant import FORMATS, StoredLinear, load_quantized, packing, save_quantized
from paceline.quant.grids import E2M1
from paceline.seqpack import Example, InputError

TOKENS = torch.tensor(tiny.token_prompts(30))


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("shard_bytes", [2**31, 100_000])
def test_int8_exported_equals_quantized_in_transformers_and_here(tmp_path, family, shard_bytes):
    model = tiny.model(family)
    original = model(TOKENS).logits
    quant.quantize(model)
    save_quantized(model, tmp_path, shard_bytes)

    expected = model(TOKENS).logits
    assert (expected - original).abs().max() > 1e-2
    assert (len(list(tmp_path.glob("*.safetensors"))) > 1) == (shard_bytes < 2**31)
    assert len({file.stat().st_mode for file in tmp_path.iterdir()}) == 1
    for reloaded in AutoModelForCausalLM.from_pretrained(tmp_path), load_quantized(tmp_path):
        torch.testing.assert_close(reloaded(TOKENS).logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["llama", "qwen2"])
@pytest.mark.parametrize("format", FORMATS)
def test_each_trained_layer_is_the_same_in_transformers_and_here(tmp_path, format, family):
    model = quantized.trained(format, family, keep=("*.1.mlp.up_proj",))
    save_quantized(model, tmp_path)
    quant.check_export(model, tmp_path)
    seen, _ = quantized.record_layers(model, TOKENS)
    ours, theirs = load_quantized(tmp_path), AutoModelForCausalLM.from_pretrained(tmp_path)
    theirs.hf_quantizer.compressor.decompress_model(theirs)
    torch.nn.Module.float(theirs)

    assert (
        ours.lm_head.weight.data_ptr() == ours.model.embed_tokens.weight.data_ptr()
        or family != "llama"
    )
    assert sum(isinstance(m, StoredLinear) for m in ours.modules()) == 12  # gate_proj went with up
    # compressed-tensors decodes NVFP4 to bfloat16, and spreads INT8 activations over 127.5 levels.
    tolerance = {"nvfp4": 5e-3, "w8a8": 2e-2}.get(format, 1e-4)
    for name, (x, y) in seen.items():
        quantized.assert_same_outputs(ours.get_submodule(name)(x), y, name)
        assert (
            (theirs.get_submodule(name)(x) - y).norm(dim=-1) / y.norm(dim=-1)
        ).median() < tolerance


@pytest.mark.parametrize("family", tiny.OTHER_FAMILIES)
@pytest.mark.parametrize("format", ["int8", "int4"])
def test_experts_and_gemma_reload_in_transformers_and_here(tmp_path, format, family):
    model = quantized.trained(format, family, intermediate_size=192)
    save_quantized(model, tmp_path)
    loaders = [load_quantized, AutoModelForCausalLM.from_pretrained]
    for reloaded in (load(tmp_path) for load in loaders[: 1 + (family != "gemma4")]):
        torch.testing.assert_close(reloaded(TOKENS).logits, model(TOKENS).logits, atol=2e-4, rtol=0)


@pytest.mark.parametrize("format", ["w8a8", "fp8", "nvfp4"])
def test_an_expert_that_calibration_never_reached_is_exported_right(tmp_path, format):
    model = quantized.original("qwen3_moe", num_experts=16)
    quant.quantize(model, format, [quantized.batch(2)])  # Two tokens reach four at the most.
    quant.fit(model, quantized.batch(2))
    save_quantized(model, tmp_path)
    original, loaded = quantized.original("qwen3_moe", num_experts=16), load_quantized(tmp_path)

    x = torch.randn(16, 128) / 2
    routed = x, torch.arange(16)[:, None], torch.ones(16, 1)
    exact, fake, stored = (
        m.model.layers[1].mlp.experts(*routed) for m in (original, model, loaded)
    )
    quantized.assert_same_outputs(stored, fake, format)
    assert ((fake - exact).norm(dim=1) / exact.norm(dim=1)).max() < 0.6 ** (
        1 + 3 * (format != "nvfp4")
    )


@pytest.mark.parametrize("format", FORMATS)
def test_a_wrong_scale_fails_the_check(tmp_path, format):
    model = quantized.model(format)
    save_quantized(model, tmp_path)
    tensors = {k: v.clone() for k, v in load_file(tmp_path / "model.safetensors").items()}
    name = "model.layers.1.self_attn.k_proj.weight" + "_global" * (format == "nvfp4") + "_scale"
    tensors[name] *= 1.001
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(RuntimeError, match=r"layers\.1\.self_attn\.k_proj"):
        quant.check_export(model, tmp_path)


@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_fused_layers_share_their_scales_in_both_layouts(format):
    model = quantized.trained(format, kv_cache=True)
    ours, modelopts = (
        dict(quant.compressed_weights(model, x)) for x in ("compressed-tensors", "modelopt")
    )
    for group, parent in zip(quant.FUSED, ("self_attn", "mlp"), strict=True):
        layers = [f"model.layers.1.{parent}.{name}" for name in group]
        for key in ("weight_scale" + "_2" * (format == "nvfp4"), "input_scale"):
            assert len({float(modelopts[f"{layer}.{key}"]) for layer in layers}) == 1
    attention = model.model.layers[0].self_attn
    key, amax = "model.layers.0.self_attn.k_", float(attention.k_bmm_quantizer.amax)
    assert (
        float(ours[key + "scale"])
        == float(modelopts[key + "proj.k_scale"])
        == pytest.approx(amax / 448)
    )
    if format == "nvfp4":
        amax = float(attention.k_proj.weight_quantizer.amax)
        assert float(modelopts[key + "proj.weight_scale_2"]) == pytest.approx(amax / 2688)
        assert float(ours[key + "proj.weight_global_scale"]) == pytest.approx(2688 / amax)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("format", ["int8", "int4"])
def test_each_weight_rounds_to_the_nearest_level_of_its_stored_scale(tmp_path, format, dtype):
    model = quantized.original(dtype=dtype)
    model.model.layers[0].mlp.up_proj.weight[3] = 0  # A dead channel has no range.
    model.model.layers[0].mlp.up_proj.weight[4] *= 1e-3  # Its scale is subnormal in float16.
    quant.quantize(model, format)
    save_quantized(model, tmp_path)

    loaded = load_quantized(tmp_path).named_modules()
    layers = {name: layer for name, layer in loaded if isinstance(layer, StoredLinear)}
    assert len(layers) == 7 * model.config.num_hidden_layers
    for name, layer in layers.items():
        assert layer.scale.dtype == dtype
        scale = layer.scale.float().repeat_interleave(
            layer.levels().shape[1] // layer.scale.shape[1], 1
        )
        steps = model.get_submodule(name).weight.float() / scale
        low = -(2 ** (FORMATS[format].bits - 1))
        assert (steps.clamp(low, -low - 1) - layer.levels()).abs().max() <= 0.501


@pytest.mark.parametrize("columns", [1, 4, 66, 127])
def test_packing_equals_compressed_tensors_own(columns):
    levels = torch.randint(-128, 128, (9, columns), dtype=torch.int8)
    assert torch.equal(packing.pack_int8(levels), pack_to_int32(levels, num_bits=8))
    assert torch.equal(packing.unpack_int8(packing.pack_int8(levels), columns), levels)
    levels = torch.randint(-8, 8, (9, 8 * columns), dtype=torch.int8)
    assert torch.equal(packing.pack_int4(levels), pack_to_int32(levels, num_bits=4))
    assert torch.equal(packing.unpack_int4(packing.pack_int4(levels)), levels)
    levels = E2M1.snap(3 * torch.randn(9, 16 * columns)) + 0.0  # No zero is negative.
    assert torch.equal(packing.pack_e2m1(levels), pack_fp4_to_uint8(levels.clone()))
    assert torch.equal(packing.unpack_e2m1(packing.pack_e2m1(levels)), levels)


def test_a_float_checkpoint_is_not_taken_for_a_quantized_one(tmp_path):
    with pytest.raises(InputError, match="that Paceline wrote"):
        load_quantized(tiny.save(tmp_path))


def test_an_int8_checkpoint_keeps_its_description(tmp_path):
    """Stored checkpoints are recognized by it."""
    save_quantized(quantized.model("int8"), tmp_path)
    described = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    weights = {"num_bits": 8, "type": "int", "symmetric": True, "strategy": "channel"}
    assert described["config_groups"] == {"group_0": {"targets": ["Linear"], "weights": weights}}


@pytest.mark.parametrize("family", ["llama", "gemma4_text"])
def test_divergence_equals_the_kl_of_whole_logits_over_the_answer(family):
    original, model = quantized.original(family), quantized.model("int8", family)
    final = model.model(TOKENS).last_hidden_state[0]
    answer = Example(TOKENS[0], torch.arange(30) >= 10, {"final": final})

    measured = quant.measure_divergence(original, [answer])

    log_p, log_q = (m(TOKENS).logits[0, 9:].log_softmax(-1) for m in (original, model))
    expected = F.kl_div(log_q, log_p, log_target=True, reduction="batchmean")
    assert measured.tokens == 21
    assert measured.kl == pytest.approx(float(expected), rel=2e-3)
    assert measured.top1_agreement == int((log_p.argmax(-1) == log_q.argmax(-1)).sum()) / 21
