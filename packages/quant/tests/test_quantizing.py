"""Rounding, calibration and fitting, against ModelOpt and slow references."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import quantized
from paceline import quant
from paceline.quant import FORMATS, Scheme
from paceline.quant.feedback import damped, round_with_feedback
from paceline.quant.grids import E2M1, E4M3, INT8, rounded
from paceline.quant.layers import fused_slots, switched_off, tensor_quantizers
from paceline.quant.weights import Rounding
from paceline.seqpack import InputError, final_states

LEVELS = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def kl(model, batch):
    result = quant.Distillation(model)(model, batch)
    return float(result.sum_loss / result.count)


@given(st.lists(st.floats(-9, 9, width=32) | st.integers(-28, 28).map(lambda n: n / 4), min_size=1))
def test_e2m1_gives_the_nearest_level_and_the_even_one_on_a_tie(values):
    def nearest(value):
        place = min(range(8), key=lambda i: (abs(abs(value) - float(LEVELS[i])), i % 2))
        return float(LEVELS[place]) * (-1 if value < 0 else 1)

    assert E2M1.snap(torch.tensor(values)).tolist() == [nearest(value) for value in values]


def test_the_grids_equal_modelopts_own_quantizers():
    from modelopt.torch.quantization.qtensor import NVFP4QTensor
    from modelopt.torch.quantization.tensor_quant import fake_tensor_quant, fp8_eager

    x = torch.randn(40, 64) * torch.rand(40, 1)
    amax, by_row = x.abs().max(), x.abs().amax(1, keepdim=True)
    torch.testing.assert_close(rounded(x, INT8, None), fake_tensor_quant(x, by_row, None, 8))
    torch.testing.assert_close(rounded(x, E4M3, amax / 448), fp8_eager(x, amax))
    packed, scale, unit = NVFP4QTensor.quantize(x.clone(), 16)
    theirs = packed.dequantize(torch.float32, scale=scale, double_scale=unit, block_sizes={-1: 16})
    torch.testing.assert_close(rounded(x, E2M1, amax / 2688), theirs)


@pytest.mark.gpu
def test_on_cuda_nvfp4_equals_modelopts_fake_quantization():
    from modelopt.torch.quantization.config import QuantizerAttributeConfig
    from modelopt.torch.quantization.nn import TensorQuantizer

    x = torch.randn(256, 512, device="cuda")
    blocks = {-1: 16, "type": "dynamic", "scale_bits": (4, 3)}
    theirs = TensorQuantizer(QuantizerAttributeConfig(num_bits=(2, 1), block_sizes=blocks))(x)
    assert torch.isclose(rounded(x, E2M1, x.abs().max() / 2688), theirs).float().mean() > 0.999


def test_rounding_with_feedback_equals_modelopts_gptq():
    from modelopt.torch.quantization.utils import calib_utils

    x = torch.randn(500, 150) @ torch.randn(150, 150)
    weight, hessian = torch.randn(7, 150), damped(x.T @ x)
    rounding = Rounding(FORMATS["int8"], 0, torch.float32)
    codes, scales = round_with_feedback(weight, hessian, rounding, None)

    order = hessian.diagonal().argsort(descending=True)
    theirs, step = weight[:, order].double(), scales[:, 0].double()
    inverse = calib_utils.compute_hessian_inverse(hessian[order][:, order].double(), theirs, 0)
    calib_utils.gptq_blockwise_update(theirs, inverse, 32, lambda w: INT8.snap(w / step) * step)
    assert (codes[:, order] == (theirs / step).round()).float().mean() > 0.99


@pytest.mark.parametrize("format", ["int4", "nvfp4", "fp8"])
def test_experts_rounded_together_get_what_each_gets_alone(format):
    x = torch.randn(3, 200, 64) @ torch.randn(3, 64, 64)
    weights, hessians = torch.randn(3, 5, 64), damped(x.mT @ x)
    rounding = Rounding(FORMATS[format], {"int4": 32, "nvfp4": 16}.get(format, 0), torch.bfloat16)
    units = [None] * 3 if format == "int4" else torch.rand(3, 1, 1) / 50 + 0.02
    together = round_with_feedback(weights, hessians, rounding, None if format == "int4" else units)
    for expert in range(3):
        alone = round_with_feedback(weights[expert], hessians[expert], rounding, units[expert])
        for ours, theirs in zip(together, alone, strict=True):
            assert (ours[expert].float() == theirs.float()).float().mean() > 0.98


@pytest.mark.parametrize(
    ("format", "family"),
    [*((name, "llama") for name in FORMATS), ("int4", "qwen3_moe"), ("int4", "gemma4_text")],
)
def test_fitting_lowers_the_kl_on_new_text_and_leaves_the_original_as_it_was(format, family):
    model, unseen = (
        quantized.model(format, family, intermediate_size=192),
        quantized.batch(600, seed=5),
    )
    before = kl(model, unseen)
    quant.fit(model, quantized.batch(*[200] * 20, seed=1))
    assert kl(model, unseen) < 0.95 * before
    with switched_off(tensor_quantizers(model).values()):
        original = quantized.original(family, intermediate_size=192)
        torch.testing.assert_close(final_states(model, unseen), final_states(original, unseen))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_smoothing_tames_an_outlying_channel_and_changes_no_float_output(dtype):
    def outlying():
        model = quantized.original("qwen2", dtype=dtype)
        for layer in model.model.layers:
            layer.post_attention_layernorm.weight[5] *= 256
            layer.mlp.gate_proj.weight[:, 5] /= 256
            layer.mlp.up_proj.weight[:, 5] /= 256
        return model

    model, batch = outlying(), quantized.batch()
    quant.quantize(model, "w8a8", [batch])
    assert kl(model, batch) < 5e-3
    with switched_off(tensor_quantizers(model).values()):
        assert torch.equal(final_states(model, batch), final_states(outlying(), batch))


@pytest.mark.parametrize("format", ["int4", "nvfp4"])
def test_layer_by_layer_gives_the_same_checkpoint_and_holds_one_layer(format):
    whole, model = (quantized.original(dtype=torch.bfloat16) for _ in range(2))
    whole.float()
    wide, layers = [], list(model.model.layers)
    for layer in model.model.layers:
        layer.mlp.register_forward_hook(
            lambda *_: wide.append([x.mlp.up_proj.weight.itemsize for x in layers])
        )

    def work(model):
        quant.quantize(model, Scheme(format, kv_cache=True), [quantized.batch()], torch.bfloat16)
        quant.fit(model, quantized.batch(100, 80))
        return quant.sensitivities(model, quant.Distillation(model), [quantized.batch()])

    with quant.layer_by_layer(model, torch.device("cpu"), torch.float32):
        assert work(model) == work(whole)
    assert {tuple(sizes) for sizes in wide} == {(4, 2), (2, 4)}
    assert {p.dtype for p in model.parameters()} == {torch.bfloat16}
    expected = dict(quant.compressed_weights(whole))
    for name, tensor in quant.compressed_weights(model):
        assert torch.equal(tensor.float(), expected[name].float()), name


@pytest.mark.parametrize("format", ["int4", "fp8"])
def test_a_layers_share_is_about_the_kl_that_it_causes_alone(format):
    model, batch = quantized.model(format), quantized.batch(500, 500)
    found = quant.sensitivities(model, quant.Distillation(model), [batch])
    alone = []
    for layer in found:
        with quant.layers_in_floats(model, fused_slots(model).keys() - {layer.layer}):
            alone.append(kl(model, batch))
    assert [x.share for x in found] == pytest.approx([x / sum(alone) for x in alone], abs=0.04)


@pytest.mark.parametrize(("format", "size"), [("int4", 32), ("nvfp4", 16)])
def test_a_width_that_no_block_divides_is_refused_by_name(format, size):
    with pytest.raises(InputError, match=rf"layers\.0\.mlp\.down_proj reads 200 .* of {size} "):
        quantized.model(format, intermediate_size=200)
    kept = quantized.model(format, keep=("*.down_proj",), intermediate_size=200)
    assert not kept.model.layers[0].mlp.down_proj.weight_quantizer.is_enabled


def test_a_diverged_checkpoint_is_refused_by_name():
    model = quantized.original()
    model.model.layers[1].self_attn.o_proj.weight[0, 0] = torch.nan
    with pytest.raises(InputError, match=r"layers\.1\.self_attn\.o_proj"):
        quant.quantize(model)


@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_activations_that_overflow_in_calibration_are_refused_by_name(format):
    model = quantized.original()
    model.model.layers[1].post_attention_layernorm.weight *= 1e25
    with pytest.raises(InputError, match=r"layers\.1\.mlp\.down_proj"):
        quant.quantize(model, format, [quantized.batch()])


def test_bad_requests_name_their_cause():
    with pytest.raises(InputError, match=r"already quantized: see model\.layers\.0"):
        quant.quantize(quantized.model("int8"), "int4")
    with pytest.raises(InputError, match="needs batches"):
        quant.quantize(quantized.original(), "fp8")
    with pytest.raises(InputError, match=r"keep has \*\.dwn_proj"):
        quantized.model("int8", keep=("*.dwn_proj",))
    with pytest.raises(InputError, match=r"layers\.0\.mlp\.experts\. Experts cannot"):
        quantized.model("int8", "qwen3_moe", keep=("*.layers.0.*",))
