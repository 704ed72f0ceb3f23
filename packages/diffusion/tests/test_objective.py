"""All canvases in one pass, against transformers' own forward on one canvas at a time."""

import copy
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model

import tiny_diffusion as tiny
from paceline.diffusion import diffusion_objective, lora_targets
from paceline.diffusion.passes import canvas_states
from paceline.seqpack import Head, InputError

SETTINGS = [
    {},
    {"variant": "reweighted-ce", "weight_clip": 2.0, "encoder_loss_weight": 0},
    {"variant": "loo-ce", "self_conditioning": 1, "decoder_loss_weight": 0.5},
    {"variant": "reweighted-loo-ce", "self_conditioning": 0, "encoder_loss_weight": 0.3},
]


def mean_loss(model, batch):
    loss, count, _ = diffusion_objective(model, batch)
    return loss / count


def assert_equals_one_at_a_time(model, examples, checkpointing=False, **chosen):
    collate, stock = tiny.collator(model, **chosen), copy.deepcopy(model)
    if checkpointing:
        model.activation_checkpointing_enable()
    ours = mean_loss(model, collate(examples, step=0))
    theirs = tiny.one_at_a_time(stock, collate, examples).mean()
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=0)
    tiny.assert_same_gradients(tiny.gradients(model, ours), tiny.gradients(stock, theirs))


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("chosen", SETTINGS)
def test_one_pass_has_the_loss_and_gradient_of_one_canvas_at_a_time(chosen, checkpointing):
    assert_equals_one_at_a_time(tiny.model(), tiny.examples(), checkpointing, **chosen)


@pytest.mark.parametrize("two_way", ["vision", None])
def test_so_it_has_with_images_beside_plain_text(two_way):
    plain = tiny.examples()
    examples = [tiny.with_image(plain[0]), plain[1], tiny.with_image(plain[2], 2, 4)]
    assert_equals_one_at_a_time(tiny.model(use_bidirectional_attention=two_way), examples, True)


@settings(max_examples=12)
@given(
    st.lists(st.lists(st.integers(1, 14), min_size=2, max_size=4), min_size=1, max_size=3),
    st.integers(2, 12),
)
def test_so_it_has_for_any_turns_and_window(shapes, window):
    examples = [tiny.example(*turns, seed=seed) for seed, turns in enumerate(shapes)]
    assert_equals_one_at_a_time(tiny.model(sliding_window=window), examples)


def test_logits_are_made_in_chunks_with_the_same_result(monkeypatch):
    made, logits = [], Head.logits
    monkeypatch.setattr("paceline.diffusion.chunked.chunk_size", lambda *_: 7)
    monkeypatch.setattr(Head, "logits", lambda s, x, out: made.append(len(x)) or logits(s, x, out))
    assert_equals_one_at_a_time(tiny.model(), tiny.examples(), variant="loo-ce")
    assert max(made) == 7


def test_one_microbatch_equals_many():
    model, examples = tiny.model(), tiny.examples()
    collate = tiny.collator(model)
    whole = diffusion_objective(model, collate(examples, step=3))
    rows = [collate(examples[a:b], step=3, first_index=a) for a, b in [(0, 1), (1, 4), (4, 5)]]
    parts = [diffusion_objective(model, row) for row in rows]
    assert whole.count == sum(part.count for part in parts) == 12 * tiny.LENGTH
    for name in ("diffusion_loss", "encoder_loss"):
        torch.testing.assert_close(whole.metrics[name], sum(part.metrics[name] for part in parts))
    torch.testing.assert_close(whole.sum_loss, sum(whole.metrics.values()))
    tiny.assert_same_gradients(
        tiny.gradients(model, sum(part.sum_loss for part in parts)),
        tiny.gradients(model, whole.sum_loss),
    )


def test_text_is_encoded_once_and_only_chosen_canvases_get_a_first_pass():
    model, seen = tiny.model(), []
    batch = tiny.collator(model)(tiny.examples(), step=0)
    model.model.decoder.layers[0].register_forward_hook(
        lambda _, inputs, out: seen.append((out.shape[1], out.requires_grad))
    )
    diffusion_objective(model, batch)
    assert 0 < batch.conditioned < len(batch.xt)
    first = batch.conditioned * tiny.LENGTH
    assert seen == [(len(batch.input_ids), True), (first, False), (batch.xt.numel(), True)]


def reach(model, canvas):
    """The clean tokens that change what the model makes of a canvas, for a 15-token prompt."""
    batch = tiny.collator(model, self_conditioning=0)([tiny.example(15, 27)], step=0)

    def states(ids):
        return canvas_states(model, replace(batch, input_ids=ids), None)[1].view(4, -1)[canvas]

    swaps = batch.input_ids + torch.eye(42, dtype=torch.long)
    before = states(batch.input_ids)
    return [place for place, ids in enumerate(swaps) if (states(ids) - before).abs().max() > 1e-4]


@torch.no_grad()
def test_a_canvas_sees_all_that_precedes_it_and_none_of_its_own_clean_tokens():
    assert reach(tiny.model(), canvas=1) == list(range(15 + tiny.LENGTH))


@torch.no_grad()
def test_a_sliding_layer_shows_a_canvas_the_last_window_less_one_tokens():
    model = tiny.model()
    for layer in model.model.decoder.layers[1:]:
        layer.self_attn.o_proj.weight.zero_()
    assert reach(model, canvas=2) == list(range(31 - (tiny.WINDOW - 1), 31))


def test_checkpointing_keeps_the_prompts_gradient_and_the_kind_that_cannot_is_refused():
    model, example = tiny.model(), tiny.example(6, 8)
    batch = tiny.collator(model, encoder_loss_weight=0)([example], step=0)
    model.activation_checkpointing_enable({"use_reentrant": False})
    embedded = []
    model.model.decoder.embed_tokens.register_forward_hook(lambda *call: embedded.append(call[2]))
    [by_prompt] = torch.autograd.grad(mean_loss(model, batch), embedded[0])
    assert len(by_prompt) == 6
    assert by_prompt.norm(dim=1).min() > 1e-4
    model.activation_checkpointing_enable({"use_reentrant": True})
    with pytest.raises(InputError, match="use_reentrant=False"):
        diffusion_objective(model, batch)


def test_an_adapter_on_shared_weights_is_merged_once():
    model = tiny.model()
    stock, collate = copy.deepcopy(model), tiny.collator(model)
    config = LoraConfig(r=4, target_modules=lora_targets(model), init_lora_weights=False)
    adapted = get_peft_model(model, config)
    trained = mean_loss(model, collate(tiny.examples(), step=0))
    stock.load_state_dict(adapted.merge_and_unload().state_dict())
    torch.testing.assert_close(tiny.one_at_a_time(stock, collate, tiny.examples()).mean(), trained)
    assert abs(trained - tiny.one_at_a_time(tiny.model(), collate, tiny.examples()).mean()) > 1e-3


@pytest.mark.parametrize("checkpointing", [False, True])
def test_under_autocast_every_weight_gets_its_gradient(checkpointing):
    model = tiny.model(top_k_experts=4)  # Rounding would otherwise change the chosen experts.
    batch = tiny.collator(model, self_conditioning=1)(tiny.examples(), step=0)
    exact = tiny.gradients(model, mean_loss(model, batch))
    if checkpointing:
        model.activation_checkpointing_enable()
    with torch.autocast("cpu", torch.bfloat16):
        loss = mean_loss(model, batch)
    tiny.assert_same_gradients(tiny.gradients(model, loss), exact, 0.15)


def test_a_step_stays_on_its_device_and_reads_nothing_back():
    with torch.device("meta"):
        model = tiny.model().bfloat16()
    batch = tiny.collator(model, variant="loo-ce")(tiny.examples(), "meta", step=0)
    assert all(x.is_meta for x in tiny.gradients(model, mean_loss(model, batch)).values())
    assert model.lm_head.weight.grad is not None


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m: m.model.decoder.layers[1].layer_scalar.mul_(2), "layer_scalar"),
        (lambda m: setattr(m.config.text_config, "use_bidirectional_attention", "all"), "causal"),
        (lambda m: setattr(m.config.text_config, "attention_dropout", 0.1), "dropout"),
        (lambda m: m.set_attn_implementation("eager"), "eager"),
    ],
)
def test_a_model_that_one_pass_would_change_is_refused(change, cause):
    change(model := tiny.model())
    with pytest.raises(InputError, match=cause):
        diffusion_objective(model, tiny.collator(model)(tiny.examples(), step=0))
