import copy
from dataclasses import replace

import pytest
import torch

import tiny
from paceline.draft import (
    acceptance_length,
    new_draft,
    objective_for,
    prime,
    tag_draft_parameters,
    with_draft,
)
from paceline.seqpack import collate, sft_objective
from paceline.specdecode import Decoding, EmbeddedEngine
from paceline.train import Schedule, train


@pytest.fixture(params=tiny.METHODS)
def job(request):
    target = tiny.model()
    draft = tiny.draft(target, None, request.param, guesses=3)
    engine = EmbeddedEngine(target, stop_tokens=(), compiled=False)
    examples = [
        engine.generate([prompt], Decoding(length, keep_states=draft.config.taps))[0].as_example()
        for prompt, length in zip(tiny.token_prompts(5, 9, 2), (20, 3, 11), strict=True)
    ]
    every_shift = {} if request.param == "eagle3" else {"tilings": 3}  # so nothing is drawn
    return draft, objective_for(draft, target, **every_shift), examples


def run(draft, objective, steps, count):
    optimizer = torch.optim.SGD([p for p in draft.parameters() if p.requires_grad], 0.1)
    schedule = Schedule(count, warmup_steps=1)
    return list(train(draft, objective, steps, [optimizer], schedule, max_grad_norm=1e9))


def test_one_microbatch_equals_many_uneven_ones(job):
    draft, objective, examples = job
    other = copy.deepcopy(draft)
    whole = run(draft, objective, [[collate(examples)]] * 9, count=3)
    split = run(other, objective, [[collate([example]) for example in examples]] * 9, count=3)
    assert [step.tokens for step in split] == [31] * 3
    assert [step.loss for step in split] == pytest.approx([step.loss for step in whole], rel=1e-4)
    torch.testing.assert_close(other.state_dict(), draft.state_dict(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("silent", [None, "policy", "draft"])
@pytest.mark.parametrize("max_norm", [1e9, 0.01])
def test_beside_a_policy_each_gets_the_gradient_of_its_own_unsplit_batch(job, silent, max_norm):
    draft, draft_objective, examples = job
    both = torch.nn.ModuleDict({"policy": tiny.model().requires_grad_(), "draft": draft})
    alone = copy.deepcopy(both)
    tag_draft_parameters(draft.parameters())

    def scoring(side, some):
        """The policy learns every token, and the draft only the answers."""
        masks = [(e.loss_mask | (side == "policy")) & (side != silent) for e in some]
        return collate([replace(e, loss_mask=m) for e, m in zip(some, masks, strict=True)])

    def objective(model, some):
        policy = sft_objective(model["policy"], scoring("policy", some))
        return with_draft(policy, draft_objective(model["draft"], scoring("draft", some)))

    optimizer = torch.optim.SGD([p for p in both.parameters() if p.requires_grad], 1.0)
    steps, schedule = [[examples[:1], examples[1:]]], Schedule(1, warmup_steps=1)
    [step] = train(both, objective, steps, [optimizer], schedule, max_norm)

    losses = {"policy": step.loss, "draft": step.metrics["draft_loss"]}
    for side, own in [("policy", sft_objective), ("draft", draft_objective)]:
        loss, count, _ = own(alone[side], scoring(side, examples))
        assert (count == 0) == (side == silent)
        (mean := loss / count.clamp(min=1)).backward()
        assert losses[side] == pytest.approx(mean.item(), rel=1e-4, abs=1e-5)
        torch.nn.utils.clip_grad_norm_(alone[side].parameters(), max_norm)
        for after, before in zip(both[side].parameters(), alone[side].parameters(), strict=True):
            expected = before if before.grad is None else before - before.grad
            torch.testing.assert_close(after, expected, atol=1e-6, rtol=1e-4)


def test_a_loss_that_is_not_finite_stops_before_the_weights_change(job):
    draft, objective, examples = job
    before = copy.deepcopy(draft.state_dict())
    examples[0].features["taps"][7] = torch.nan
    with pytest.raises(FloatingPointError, match="Step 1"):
        run(draft, objective, [[collate(examples)]], count=1)
    torch.testing.assert_close(draft.state_dict(), before)


def test_the_rate_runs_down_with_whichever_limit_is_nearer():
    schedule = Schedule(steps=100, seconds=50, warmup_steps=4, decay_share=0.5)
    assert schedule.rate_factor(0, 0) == 0.25
    assert schedule.rate_factor(20, 10) == 1
    assert schedule.rate_factor(75, 10) == schedule.rate_factor(20, 37.5) == 0.5


def test_a_step_in_bfloat16_is_close_to_float32(job):
    draft, objective, examples = job
    expected = objective(draft, collate(examples)).sum_loss
    with torch.autocast("cpu", torch.bfloat16):
        loss = objective(draft, collate(examples)).sum_loss
    gradients = [torch.autograd.grad(x, draft.fc.weight)[0].flatten() for x in (loss, expected)]
    torch.testing.assert_close(loss, expected, rtol=0.02, atol=0)
    assert torch.cosine_similarity(*gradients, dim=0) > 0.98


def test_priming_makes_an_untrained_draft_continue_a_repeat():
    rope = {"rope_type": "default", "rope_theta": 1e6}
    target = tiny.model(
        num_hidden_layers=3, head_dim=64, rope_parameters=rope, initializer_range=0.02
    )
    engine = EmbeddedEngine(target, stop_tokens=(), compiled=False)
    repeats = [torch.randperm(256)[:20].tolist() * 2 for _ in range(30)]
    completions = engine.generate(repeats, Decoding(1, keep_states=(0, 1, 2)))
    examples = [completion.as_example() for completion in completions]
    for example in examples:
        example.loss_mask[20:-1] = True
    draft = new_draft("eagle3", target, torch.arange(258))
    objective, held_out = objective_for(draft, target), [collate(examples[:5])]
    assert acceptance_length(draft, objective, held_out, 1) < 1.05
    prime(draft, objective.embedding, [collate(examples[5:])])
    assert acceptance_length(draft, objective, held_out, 1) > 1.3
