"""Each format, as real vLLM loads it, against the model that was trained."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import quantized
import tiny
from paceline.quant import FORMATS, FUSED, save_quantized
from serving import needs_vllm

pytestmark = [pytest.mark.slow, needs_vllm]

[TOKENS] = tiny.token_prompts(24)
CASES = [
    *((format, "compressed-tensors", False) for format in FORMATS),
    ("int8", "compressed-tensors", True),
    ("fp8", "modelopt", True),
    ("nvfp4", "modelopt", False),
]
PARTS = {"qkv_proj": FUSED[0], "gate_up_proj": FUSED[1]}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """One process loads them all, since its start takes the most time."""
    models, folders = {}, {}
    for case in CASES:
        format, layout, kv_cache = case
        keep = ("*.1.mlp.up_proj",)
        models[case] = quantized.trained(
            format, "qwen3", kv_cache=kv_cache, keep=keep, use_sliding_window=False
        )
        folders[case] = tmp_path_factory.mktemp(format)
        save_quantized(models[case], folders[case], layout=layout)
        tiny.tokenizer().save_pretrained(folders[case])
    script = Path(__file__).parent / "vllm_cpu" / "layers.py"
    command = [sys.executable, script, json.dumps(TOKENS), *folders.values()]
    subprocess.run(command, check=True, timeout=900)
    return {case: (models[case], load_file(folders[case] / "seen.safetensors")) for case in CASES}


@pytest.mark.parametrize("case", CASES, ids=str)
def test_each_layer_fused_or_not_gives_the_trained_layers_outputs(served, case):
    model, seen = served[case]
    layers = [name.removesuffix("/x") for name in seen if name.endswith("/x")]
    assert len(layers) == 8
    for name in layers:
        parent, _, leaf = name.rpartition(".")
        parts = (model.get_submodule(f"{parent}.{part}") for part in PARTS.get(leaf, [leaf]))
        expected = torch.cat([part(seen[f"{name}/x"]) for part in parts], -1)
        quantized.assert_same_outputs(seen[f"{name}/y"], expected, name)


@pytest.mark.parametrize("case", [c for c in CASES if not FORMATS[c[0]].activations], ids=str)
def test_with_float_activations_the_log_probabilities_are_the_trained_models(served, case):
    model, seen = served[case]
    log_probs = model(torch.tensor([TOKENS])).logits[0, :-1].log_softmax(-1)
    expected = log_probs.gather(1, torch.tensor(TOKENS[1:])[:, None])[:, 0]
    assert (seen["log_probs"] - expected).abs().median() < 1e-4


@pytest.mark.parametrize("case", [case for case in CASES if case[2]], ids=str)
def test_the_cache_has_the_calibrated_scales(served, case):
    model, seen = served[case]
    found = {re.search(r"\d+", name)[0]: x for name, x in seen.items() if name.endswith("/kv")}
    for number, layer in enumerate(model.model.layers):
        ranges = [layer.self_attn.k_bmm_quantizer.amax, layer.self_attn.v_bmm_quantizer.amax]
        torch.testing.assert_close(found[str(number)], torch.stack(ranges) / 448)
