"""Training against a slow reference, which drafts from one place in one sequence at a time."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import tiny
from paceline.draft import Eagle3, objective_for, with_states
from paceline.draft.losses import divergence
from paceline.draft.methods import build
from paceline.seqpack import Example, collate

MASKS = ["0000111111", "001", "0011100111", "00000"]
WINDOW = {"sliding_window": 4, "num_attention_heads": 6, "head_dim": 32}
CASES = {  # the target's family, the method, its layers, and changes to its config
    "eagle3": ("llama", "eagle3", 1, {}),
    "eagle3-deep-window": ("mistral", "eagle3", 2, {"qk_norm": True, "norm_output": False}),
    "eagle3-narrow-window": ("llama", "eagle3", 1, {"windows": (2,), "norm_before_residual": True}),
    "dflash": ("llama", "dflash", 2, {}),
    "dflash-causal": ("mistral", "dflash", 1, {"sliding_window_non_causal": False}),
    "dspark": ("llama", "dspark", 1, {}),
    "dspark-window": ("mistral", "dspark", 2, {"windows": (3, None)}),
}


@pytest.fixture(params=CASES)
def job(request):
    family, method, layers, changes = CASES[request.param]
    target = tiny.model(family, **WINDOW if family == "mistral" else {})
    plain = tiny.draft(target, None, method, layers=layers, guesses=4)
    draft = build(replace(plain.config, **changes))
    draft.load_state_dict(plain.state_dict(), strict=False)
    examples = []
    for ids, mask in zip(tiny.token_prompts(*map(len, MASKS)), MASKS, strict=True):
        states = torch.cat(target(torch.tensor([ids]), output_hidden_states=True).hidden_states)
        features = {"taps": states[list(draft.config.taps)].transpose(0, 1), "final": states[-1]}
        examples.append(
            Example(torch.tensor(ids), torch.tensor([c == "1" for c in mask]), features)
        )
    return target, draft, objective_for(draft, target), examples


def attention(q, k, v, window, causal=True):
    """The queries stand at the last keys."""
    distance = torch.arange(len(k))[-len(q) :, None] - torch.arange(len(k))
    mask = (distance.abs() < (window or 99)) & ((distance >= 0) | (not causal))
    heads_first = (x.transpose(0, 1) for x in (q, k, v))
    return F.scaled_dot_product_attention(*heads_first, mask, enable_gqa=True).transpose(0, 1)


def drafted_state(draft, embedding, example, start, depth):
    """Only the tokens up to the guess, and the target's states before `start`, exist here."""
    ids, taps = example.input_ids[: start + depth + 1], example.features["taps"][:start]
    config = draft.config
    if isinstance(draft, Eagle3):
        hidden = draft.combine(taps)
        for end in range(start, len(ids)):
            states, carried = draft(
                embedding[ids[1 : end + 1]],
                hidden,
                torch.arange(end),
                lambda layer, *qkv: attention(*qkv, config.windows[layer]),
            )
            hidden = torch.cat([hidden, carried[-1:]])
        return states[-1]
    context = draft.context(taps, torch.arange(start))

    def attend(layer, q, *own):
        k, v = (torch.cat(pair) for pair in zip(context[layer], own, strict=True))
        return attention(q, k, v, config.windows[layer], not config.sliding_window_non_causal)

    block = torch.tensor([ids[start], *[config.mask_token_id] * (config.block_size - 1)])
    states = draft(embedding[block], start + torch.arange(len(block)), attend)
    return states[depth + (config.method == "dflash")]


@pytest.mark.parametrize("guesses", [None, 4])
def test_each_guess_equals_step_by_step_drafting_that_sees_no_future_and_no_neighbour(job, guesses):
    _, draft, objective, examples = job
    states, depth, reached = objective.unroll(draft, collate(examples), guesses)
    scored = [(e, int(token)) for e in examples for token in e.loss_mask.nonzero()]
    for copy in range(len(states)):
        for i, (example, token) in enumerate(scored):
            start = token - int(depth[copy, i])
            assert reached[copy, i] == example.loss_mask[max(start, 0) : token + 1].all()
            if reached[copy, i]:
                slow = drafted_state(draft, objective.embedding, example, start, token - start)
                torch.testing.assert_close(states[copy, i], slow, atol=1e-4, rtol=1e-4)
    if guesses:
        assert set(depth[reached[:, 5], 5].tolist()) == {0, 1, 2, 3}


def test_the_loss_mask_and_the_teacher_are_shifted_with_the_tokens(job):
    """Scoring only the last token trains one guess: at what the target predicts after it."""
    target, draft, objective, (_, example, *_) = job
    first_only = replace(objective, loss="kl", decay=0.0, teacher_temperature=1.0)
    p = target(example.input_ids[None]).logits[0, -1, draft.vocabulary].softmax(-1)
    state = drafted_state(draft, objective.embedding, example, 2, 0)
    logits, extra = draft.lm_head(state), 0
    if draft.config.method == "dspark":
        code = draft.markov_head.markov_w1(example.input_ids[-1])
        logits = logits + draft.markov_head.markov_w2(code)
        confidence = draft.confidence_head.proj(torch.cat([state, code]))[0]
        extra = F.binary_cross_entropy_with_logits(confidence, p.minimum(logits.softmax(-1)).sum())
    expected = F.kl_div(logits.log_softmax(-1), p, reduction="sum") + extra
    result = first_only(draft, collate([example]))
    assert result.count == 1
    # One in four of a block's guesses is a first one, so it stands for four.
    torch.testing.assert_close(result.sum_loss, expected * (1 if isinstance(draft, Eagle3) else 4))


def test_packed_loss_and_gradients_equal_unpacked(job):
    _, draft, objective, examples = job

    def run(members):
        torch.manual_seed(0)
        return objective(draft, collate(members))

    trained = [p for p in draft.parameters() if p.requires_grad]
    packed, apart = run(examples), [run([example]) for example in examples]
    loss = sum(result.sum_loss for result in apart)
    assert packed.count == sum(result.count for result in apart) == 13
    torch.testing.assert_close(packed.sum_loss, loss)
    gradients = [torch.autograd.grad(value, trained) for value in (packed.sum_loss, loss)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@given(st.sampled_from(["kl", "acceptance", "l1"]), st.floats(0.1, 8), st.integers(0, 99))
def test_each_loss_and_its_gradient_equal_the_formula_under_autograd(loss, spread, seed):
    torch.manual_seed(seed)
    teacher = spread * torch.randn(5, 11, dtype=torch.float64)
    logits = (teacher + spread * torch.randn(2, 5, 11)).requires_grad_()
    p, q = teacher.softmax(-1), logits.softmax(-1)
    kl, alpha = (p * (p / q).log()).sum(-1), p.minimum(q).sum(-1)
    weight, top = (-3 * alpha.detach()).exp(), q[:, range(5), p.argmax(1)]
    expected = {
        "kl": kl,
        "acceptance": weight * kl + (1 - weight) * (1 - alpha),
        "l1": 0.9 * (p - q).abs().sum(-1) - 0.1 * top.log(),
    }[loss]
    [gradient] = torch.autograd.grad(expected.sum(), logits)
    ours = divergence(loss, p.log(), q.detach().log())
    torch.testing.assert_close(ours, (expected, gradient, alpha))


@pytest.mark.parametrize("method", tiny.METHODS)
def test_no_tensor_holds_the_logits_of_a_whole_row(method):
    size, tokens = 30_000, 1200
    target = tiny.model(vocab_size=size, hidden_size=32, num_hidden_layers=1)
    draft, ids = tiny.draft(target, torch.arange(size), method), torch.arange(tokens // 6)
    batch = with_states(target, collate([Example(ids, ids >= 0)] * 6), draft.config.taps)
    with torch.profiler.profile(profile_memory=True) as profile:
        objective_for(draft, target)(draft, batch).sum_loss.backward()
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert 0 < largest < tokens * size * 4 / 4


@pytest.mark.parametrize("family", ["qwen3", *tiny.OTHER_FAMILIES])
def test_states_computed_on_the_fly_are_transformers_for_each_sequence(family):
    target, start = tiny.target(family), list(range(1, 9))
    rows = [torch.tensor(start + ids) for ids in tiny.token_prompts(50, 3)]
    alone = [torch.cat(target(ids[None], output_hidden_states=True).hidden_states) for ids in rows]
    states = torch.cat(alone, 1)
    batch = with_states(target, collate([Example(ids, ids > 0) for ids in rows]), (0, 3))
    expected = {"taps": states[[0, 3]].transpose(0, 1), "final": states[-1]}
    torch.testing.assert_close(batch.features, expected, atol=5e-3, rtol=0)
