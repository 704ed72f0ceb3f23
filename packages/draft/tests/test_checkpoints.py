import json
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

import tiny
from paceline.draft import (
    default_taps,
    load_draft,
    new_draft,
    objective_for,
    save_draft,
    with_states,
)
from paceline.draft.rotary import rotate
from paceline.seqpack import Example, InputError, collate

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
ROPES = {
    "theta": {"rope_type": "default"},
    "partial": {"rope_type": "default", "partial_rotary_factor": 0.5},
    "linear": {"rope_type": "linear", "factor": 2.0},
    "yarn": YARN,
    "partial yarn": YARN | {"partial_rotary_factor": 0.5},
    "llama3": tiny.FAMILIES["llama"]["rope_parameters"],
    "proportional": {"rope_type": "proportional", "partial_rotary_factor": 0.25},
}


def loss_of(draft, target):
    ids = torch.tensor(tiny.token_prompts(40)[0])
    batch = with_states(target, collate([Example(ids, ids >= 0)]), draft.config.taps)
    torch.manual_seed(0)
    return objective_for(draft, target)(draft, batch).sum_loss


def saved(folder, target, *arguments, **shape):
    draft = tiny.draft(target, *arguments, **shape)
    save_draft(draft, folder, "some/target", target)
    return draft


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def rewrite(folder, config=None, weights=None):
    if config:
        (folder / "config.json").write_text(json.dumps(config(config_of(folder))))
    if weights:
        save_file(weights(load_file(folder / "model.safetensors")), folder / "model.safetensors")


def without(name):
    return lambda items: {key: value for key, value in items.items() if key != name}


@pytest.mark.parametrize("method", tiny.METHODS)
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3_moe", "gemma4"])
def test_exported_equals_trained(tmp_path, family, method):
    target = tiny.target(family)
    draft = saved(tmp_path, target, None, method, layers=2)
    assert loss_of(load_draft(tmp_path), target) == loss_of(draft, target)
    assert draft.config.windows == ((24, 24) if family == "mistral" else (None, None))
    assert len({file.stat().st_mode for file in tmp_path.iterdir()}) == 1


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="vLLM exists on Linux only")
@pytest.mark.parametrize("rope", ROPES)
def test_training_rotates_as_vllm_does_from_the_export(tmp_path, rope):
    from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers.rotary_embedding import get_rope

    parameters = ROPES[rope] | {"rope_theta": 777.0}
    draft = saved(tmp_path, tiny.model("mistral", rope_parameters=dict(parameters)))
    layer = config_of(tmp_path)["transformer_layer_config"]
    assert parameters.items() <= layer["rope_parameters"].items()
    with set_current_vllm_config(VllmConfig(device_config=DeviceConfig("cpu"))):
        served = get_rope(32, layer["max_position_embeddings"], True, layer["rope_parameters"])
    x, positions = torch.randn(4, 2, 32), torch.tensor([0, 1, 300, 1023])
    expected, _ = served.forward_native(positions, x.clone())
    torch.testing.assert_close(rotate(x, draft.rotary(positions)), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("method", tiny.METHODS)
def test_a_tied_targets_head_and_the_vocabulary_map_are_exported(tmp_path, method):
    target = tiny.model(tie_word_embeddings=True)
    draft = new_draft(method, target, torch.tensor([1, 4, 7]))
    save_draft(draft, tmp_path, "some/target", target)
    weights = load_file(tmp_path / "model.safetensors")
    assert weights["d2t"].tolist() == [1, 3, 5]
    assert weights["t2d"].nonzero()[:, 0].tolist() == [1, 4, 7]
    assert weights["lm_head.weight"].equal(target.model.embed_tokens.weight[[1, 4, 7]])


def test_a_missing_full_head_and_an_equal_embedding_are_the_targets(tmp_path):
    target = tiny.model()
    saved(tmp_path, target, torch.arange(258), "dflash")
    embedding = target.model.embed_tokens.weight
    rewrite(tmp_path, weights=without("lm_head.weight"))
    rewrite(tmp_path, weights=lambda stored: stored | {"embed_tokens.weight": embedding})
    loaded = load_draft(tmp_path, target)
    assert loaded.lm_head.weight.equal(embedding)
    assert not loaded.config.own_embedding

    rewrite(tmp_path, weights=lambda stored: stored | {"embed_tokens.weight": -embedding})
    save_draft(load_draft(tmp_path, target), tmp_path / "again", "some/target", target)
    assert load_draft(tmp_path / "again").embed(torch.arange(258), embedding).equal(-embedding)


def test_a_flat_eagle3_draft_is_read_and_exported_for_the_targets_whole_context(tmp_path):
    """Its trainer writes old rotary keys, no taps, and the length that it trained at."""
    target = tiny.model("mistral", num_hidden_layers=8, sliding_window=None)
    saved(tmp_path, target)
    kept = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    layer = config_of(tmp_path)["transformer_layer_config"]
    flat = {key: layer[key] for key in (*kept, "vocab_size", "num_hidden_layers")} | {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "draft_vocab_size": 86,
        "max_position_embeddings": 64,
        "rope_theta": 5e5,
        "rope_scaling": {"type": "linear", "factor": 2.0},
    }
    rewrite(
        tmp_path,
        lambda _: flat,
        lambda w: {k.replace("layers.0", "midlayer"): w[k] for k in w if "fc_norm" not in k},
    )
    with pytest.raises(InputError, match="with its target"):
        load_draft(tmp_path)
    draft = load_draft(tmp_path, target)
    save_draft(draft, tmp_path / "again", "some/target", target)
    config = config_of(tmp_path / "again")
    layer, switches = config["transformer_layer_config"], ("norm_before_residual", "norm_output")
    assert [config[key] for key in switches] == [False, False]
    assert config["eagle_aux_hidden_state_layer_ids"] == [2, 4, 5]
    assert layer["max_position_embeddings"] == 1024
    assert {"rope_type": "linear", "rope_theta": 5e5}.items() <= layer["rope_parameters"].items()
    assert loss_of(load_draft(tmp_path / "again"), target) == loss_of(draft, target)


def test_the_speculators_format_norms_before_the_residual_unless_it_says_not(tmp_path):
    saved(tmp_path, tiny.model())
    rewrite(tmp_path, without("norm_before_residual"))
    assert load_draft(tmp_path).config.norm_before_residual


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="vLLM exists on Linux only")
@pytest.mark.parametrize("method", ["dflash", "dspark"])
@pytest.mark.parametrize("non_causal", [False, True])
@pytest.mark.parametrize("windows", [(None, None), (8, None), (8, 8)])
def test_a_refreshed_blocks_layers_see_what_vllm_lets_them(tmp_path, method, non_causal, windows):
    from vllm.model_executor.models.qwen3_dflash import _resolve_layer_attention
    from vllm.transformers_utils.configs.speculators.base import SpeculatorsConfig

    target = tiny.model()
    saved(tmp_path, target, None, method, layers=2)
    kinds = ["sliding_attention" if window else "full_attention" for window in windows]
    rewrite(tmp_path, in_layer(layer_types=kinds, sliding_window=8, is_causal=None))
    rewrite(tmp_path, lambda config: config | {"sliding_window_non_causal": non_causal})
    draft = load_draft(tmp_path, target, refresh=True)
    save_draft(draft, tmp_path / "again", "some/target", target)
    served = SpeculatorsConfig.from_pretrained(tmp_path / "again")
    for layer, window in enumerate(windows):
        assert _resolve_layer_attention(served, layer) == (window, draft.config.is_causal(layer))


def in_layer(**changes):
    return lambda c: c | {"transformer_layer_config": c["transformer_layer_config"] | changes}


@pytest.mark.parametrize(
    ("config", "weights", "cause"),
    [
        (in_layer(vocab_size=300), None, "vocab_size is 300, but the target's is 258"),
        (in_layer(hidden_size=64), None, "hidden_size is 64, but the target's is 128"),
        (lambda c: c | {"aux_hidden_state_layer_ids": [1, 9]}, None, "aux_hidden_state_layer_ids"),
        (in_layer(attention_bias=True), None, "attention_bias is True"),
        (in_layer(intermediate_size=8), None, "layers.0.mlp.down_proj.weight"),
        (in_layer(intermediate_size="wide"), None, "is damaged"),
        (lambda c: c | {"markov_head_type": "rnn"}, None, "markov_head_type is rnn"),
        (lambda c: c | {"speculators_model_type": "peagle"}, None, "holds a peagle model"),
        (without("speculators_model_type"), None, "holds a DSparkDraftModel model"),
        (without("mask_token_id"), None, "has no mask_token_id"),
        (lambda c: c | {"draft_vocab_size": "n/a"}, None, "is damaged"),
        (lambda c: [c], None, "is damaged"),
        (None, without("d2t"), "For d2t"),
        (None, lambda w: w | {"d2t": torch.arange(1, 258, 3)}, "must hold offsets"),
        (None, lambda w: w | {"mask_hidden": torch.ones(2)}, "For mask_hidden"),
    ],
)
def test_a_draft_that_would_be_misread_is_refused_by_its_field(tmp_path, config, weights, cause):
    target = tiny.model()
    saved(tmp_path, target, None, "dspark")
    rewrite(tmp_path, config, weights)
    with pytest.raises(InputError, match=cause):
        load_draft(tmp_path, target)


@pytest.mark.parametrize(("method", "count"), [("eagle3", 3), ("dflash", 5)])
def test_taps_are_distinct_layers_in_order(method, count):
    for layers in range(1, 100):
        taps = default_taps(layers, method)
        assert list(taps) == sorted(set(taps) & set(range(layers)))
        assert len(taps) == min(layers, count)
