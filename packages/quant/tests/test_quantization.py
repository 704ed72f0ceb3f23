import pytest
import torch
import torch.nn.functional as F
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from transformers import AutoModelForCausalLM

import tiny
from paceline.quant import Int8Linear, load_quantized, measure_divergence, quantize, save_quantized
from paceline.quant.packing import pack, unpack
from paceline.seqpack import Example, InputError

TOKENS = torch.tensor(tiny.token_prompts(30))


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("shard_bytes", [2**31, 100_000])
def test_exported_equals_quantized_in_transformers_and_here(tmp_path, family, shard_bytes):
    model = tiny.model(family)
    original = model(TOKENS).logits
    quantize(model)
    save_quantized(model, tmp_path, shard_bytes)

    expected = model(TOKENS).logits
    assert (expected - original).abs().max() > 1e-2
    assert (len(list(tmp_path.glob("*.safetensors"))) > 1) == (shard_bytes < 2**31)
    assert len({file.stat().st_mode for file in tmp_path.iterdir()}) == 1
    for reloaded in AutoModelForCausalLM.from_pretrained(tmp_path), load_quantized(tmp_path):
        torch.testing.assert_close(reloaded(TOKENS).logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_each_weight_rounds_to_the_nearest_level_of_its_stored_scale(tmp_path, dtype):
    model = tiny.model(dtype=dtype)
    model.model.layers[0].mlp.up_proj.weight[3] = 0  # A dead channel has no range.
    model.model.layers[0].mlp.up_proj.weight[4] *= 1e-4  # Its scale is subnormal in float16.
    quantize(model)
    save_quantized(model, tmp_path)

    layers = {
        n: m for n, m in load_quantized(tmp_path).named_modules() if isinstance(m, Int8Linear)
    }
    assert len(layers) == 7 * model.config.num_hidden_layers
    for name, layer in layers.items():
        assert (layer.weight.dtype, layer.scale.dtype) == (torch.int8, dtype)
        steps = model.get_submodule(name).weight.float() / layer.scale.float()
        assert (steps - layer.weight).abs().max() <= 0.501


@pytest.mark.parametrize("columns", [1, 4, 66, 127])
def test_packing_equals_compressed_tensors_own(columns):
    levels = torch.randint(-128, 128, (9, columns), dtype=torch.int8)
    assert torch.equal(pack(levels), pack_to_int32(levels, num_bits=8))
    assert torch.equal(unpack(pack(levels), columns), levels)


def test_a_diverged_checkpoint_is_refused_by_name():
    model = tiny.model()
    model.model.layers[1].self_attn.o_proj.weight[0, 0] = torch.nan
    with pytest.raises(InputError, match=r"layers\.1\.self_attn\.o_proj"):
        quantize(model)


def test_a_float_checkpoint_is_not_taken_for_a_quantized_one(tmp_path):
    with pytest.raises(InputError, match="not an INT8"):
        load_quantized(tiny.save(tmp_path))


def test_divergence_equals_the_kl_of_whole_logits_over_the_answer():
    original, model = tiny.model(), tiny.model()
    quantize(model)
    final = model.model(TOKENS).last_hidden_state[0]
    answer = Example(TOKENS[0], torch.arange(30) >= 10, {"final": final})

    measured = measure_divergence(original, [answer])

    log_p, log_q = (m(TOKENS).logits[0, 9:].log_softmax(-1) for m in (original, model))
    expected = F.kl_div(log_q, log_p, log_target=True, reduction="batchmean")
    assert measured.tokens == 21
    assert measured.kl == pytest.approx(float(expected), rel=1e-3)
    assert measured.top1_agreement == int((log_p.argmax(-1) == log_q.argmax(-1)).sum()) / 21
