"""The engine on each format, against the model that was quantized."""

import pytest
import torch

import quantized
import tiny
from paceline.quant import FORMATS, load_quantized, save_quantized
from paceline.specdecode import Decoding, EmbeddedEngine, product
from paceline.specdecode.product import KernelLinear

CPU = torch.device("cpu")


def exported(folder, format, family="qwen2", **options):
    model = quantized.trained(format, family, **options)
    save_quantized(model, folder)
    return model, load_quantized(folder)


def fused_qkv(loaded, device, dtype):
    attention = loaded.model.layers[1].self_attn
    return KernelLinear([attention.q_proj, attention.k_proj, attention.v_proj], device, dtype)


def expected_qkv(model, x):
    attention = model.model.layers[1].self_attn
    return torch.cat([attention.q_proj(x), attention.k_proj(x), attention.v_proj(x)], -1)


@pytest.mark.parametrize("format", FORMATS)
def test_a_fused_product_equals_the_trained_layers(tmp_path, format):
    (model, loaded), x = exported(tmp_path, format), torch.randn(2, 9, 128)
    ours = fused_qkv(loaded, CPU, torch.float32)(x)
    quantized.assert_same_outputs(ours, expected_qkv(model, x), format)


@pytest.mark.parametrize("format", ["w8a8", "fp8"])
def test_the_gpus_eight_bit_products_are_right_on_a_cpu(tmp_path, format, monkeypatch):
    (model, loaded), x = exported(tmp_path, format), torch.randn(3, 128)
    monkeypatch.setattr(product, "runs_natively", lambda *_: True)
    monkeypatch.setattr(product, "to_panels", lambda weight: weight)
    layer = fused_qkv(loaded, CPU, torch.float32)
    assert layer.weight.itemsize == 1
    quantized.assert_same_outputs(layer(x), expected_qkv(model, x), format)


@pytest.mark.parametrize("format", FORMATS)
def test_a_product_stays_on_the_device(tmp_path, format):
    layer = fused_qkv(exported(tmp_path, format)[1], torch.device("meta"), torch.bfloat16)
    result = layer(torch.empty(5, 128, device="meta", dtype=torch.bfloat16))
    assert (result.shape, result.dtype) == ((5, 128), torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("rows", [1, 70])
def test_on_cuda_a_product_is_right_within_bfloat16(tmp_path, format, rows):
    (model, loaded), x = exported(tmp_path, format), torch.randn(rows, 128).bfloat16()
    ours = fused_qkv(loaded, torch.device("cuda"), torch.bfloat16)(x.cuda()).float().cpu()
    torch.testing.assert_close(ours, expected_qkv(model, x.float()), atol=0.03, rtol=0.02)


@pytest.mark.parametrize(
    ("format", "family", "compiled"),
    [
        *((format, "qwen3", False) for format in FORMATS),
        ("fp8", "qwen3_moe", False),
        ("int4", "gemma4_text", False),
        pytest.param("int4", "llama", True, marks=pytest.mark.slow),
        pytest.param("nvfp4", "llama", True, marks=pytest.mark.slow),
    ],
)
def test_most_states_are_the_trained_models_with_its_fp8_cache(tmp_path, format, family, compiled):
    """After one value rounds the other way, later tokens differ. So the answers are short."""
    model, loaded = exported(tmp_path, format, family, kv_cache=True, intermediate_size=192)
    engine = EmbeddedEngine(loaded, stop_tokens=(), compiled=compiled)
    errors = []
    for answer in engine.generate(tiny.token_prompts(*[3] * 9), Decoding(3, keep_states=())):
        example = answer.as_example()
        expected = model.model(example.input_ids[None]).last_hidden_state[0]
        errors.append((example.features["final"] - expected).norm() / expected.norm())
    assert torch.stack(errors).median() < 1e-4
