import json

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import tiny
from paceline.draft import Eagle3Objective, default_taps, load_draft, save_draft
from paceline.seqpack import Example, InputError, collate


@pytest.fixture(params=["llama", "mistral"])
def target(request):
    changes = {"sliding_window": 4, "num_attention_heads": 6, "head_dim": 32}
    return tiny.model(request.param, **changes if request.param == "mistral" else {})


@pytest.fixture
def draft(target):
    return tiny.draft(target)


@pytest.fixture
def objective(target, draft):
    return Eagle3Objective(
        target.model.embed_tokens.weight, target.lm_head.weight[draft.vocabulary]
    )


@pytest.fixture
def examples(target, draft):
    made = []
    masks = ["0000111111", "001", "0011100111", "00000"]
    for ids, mask in zip(tiny.token_prompts(*map(len, masks)), masks, strict=True):
        output = target.model(torch.tensor([ids]), output_hidden_states=True)
        taps = torch.stack([output.hidden_states[i][0] for i in draft.config.taps], 1)
        features = {"taps": taps, "final": output.last_hidden_state[0]}
        made.append(Example(torch.tensor(ids), torch.tensor([c == "1" for c in mask]), features))
    return made


def drafted_state(draft, embedding, example, token, step):
    """The slow way: start `step` tokens before `token`, and draft up to it with a growing cache."""
    known = token - step
    hidden = draft.combine(example.features["taps"][:known])
    for end in range(known, token + 1):
        q, k, v = draft.project(
            embedding[example.input_ids[1 : end + 1]], hidden, torch.arange(end)
        )
        window = draft.config.layer.sliding_window or end
        q, k, v = (x.transpose(0, 1) for x in (q[-1:], k[-window:], v[-window:]))
        attended = F.scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(0, 1)
        hidden = torch.cat([hidden, draft.finish(hidden[-1:], attended)])
    return hidden[-1]


def test_each_training_step_equals_step_by_step_drafting(draft, objective, examples):
    states, reached = objective.unroll(draft, collate(examples))
    scored = [(e, int(token)) for e in examples for token in e.loss_mask.nonzero()]
    for step in range(objective.steps):
        for i, (example, token) in enumerate(scored):
            assert reached[step, i] == example.loss_mask[token - step : token + 1].all()
            if reached[step, i]:
                expected = drafted_state(draft, objective.embedding, example, token, step)
                torch.testing.assert_close(states[step, i], expected, atol=1e-4, rtol=1e-4)


def test_the_loss_is_the_kl_from_the_targets_next_token_logits(target, draft, objective, examples):
    example, head = examples[1], objective.teacher_head  # Only its last token is scored.
    one_step = Eagle3Objective(objective.embedding, head, steps=1, teacher_temperature=1.0)
    p = target(example.input_ids[None]).logits[0, -1, draft.vocabulary].softmax(-1)
    log_q = draft.lm_head(drafted_state(draft, objective.embedding, example, 2, 0)).log_softmax(-1)
    result = one_step(draft, collate([example]))
    assert result.count == 1
    torch.testing.assert_close(result.sum_loss, F.kl_div(log_q, p, reduction="sum"))


def test_packed_loss_and_gradients_equal_unpacked(draft, objective, examples):
    trained = [p for p in draft.parameters() if p.requires_grad]
    packed = objective(draft, collate(examples))
    apart = [objective(draft, collate([example])) for example in examples]
    loss = sum(result.sum_loss for result in apart)
    assert packed.count == sum(result.count for result in apart) == 13
    torch.testing.assert_close(packed.sum_loss, loss)
    gradients = [torch.autograd.grad(value, trained) for value in (packed.sum_loss, loss)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_exported_equals_trained(tmp_path, target, draft, objective, examples):
    save_draft(draft, tmp_path, "some/target", target.config)
    batch = collate(examples)
    assert objective(load_draft(tmp_path), batch).sum_loss == objective(draft, batch).sum_loss


def test_the_export_has_the_targets_rotary_settings_and_offset_ids(tmp_path, target, draft):
    save_draft(draft, tmp_path, "some/target", target.config)
    layer = json.loads((tmp_path / "config.json").read_text())["transformer_layer_config"]
    weights = load_file(tmp_path / "model.safetensors")
    assert layer["rope_parameters"] == target.config.rope_parameters
    assert layer["sliding_window"] == getattr(target.config, "sliding_window", None)
    assert len({file.stat().st_mode for file in tmp_path.iterdir()}) == 1
    assert weights["d2t"][:3].tolist() == [1, 3, 5]  # for target ids 1, 4 and 7
    assert weights["t2d"].nonzero()[:3, 0].tolist() == [1, 4, 7]


def test_another_variant_of_eagle3_is_refused_not_misread(tmp_path, target, draft):
    save_draft(draft, tmp_path, "some/target", target.config)
    file = tmp_path / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"norm_before_residual": True}))
    with pytest.raises(InputError, match="norm_before_residual"):
        load_draft(tmp_path)


@pytest.mark.parametrize("layers", range(1, 12))
def test_taps_are_distinct_layers_in_order(layers):
    taps = default_taps(layers)
    assert list(taps) == sorted(set(taps) & set(range(layers)))
    assert len(taps) == min(layers, 3)
