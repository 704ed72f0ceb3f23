"""GRPO and on-policy distillation, against TRL and against whole logits."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import tiny
from paceline.draft import objective_for, states_for_both
from paceline.pipelines.rewards import exact_answer, format_match, length
from paceline.quant import TEACHER
from paceline.seqpack import Example, Head, collate, final_states
from paceline.train import policy_losses as losses
from paceline.train.learner import Learner, LearnerObjective
from paceline.train.step import backward_step

PROMPT, LENGTHS = 9, [5, 12, 1, 8]


def answers(model):
    """Two groups of two. The stored log-probabilities are far enough off for every clip to bite."""
    prompts, examples = torch.randint(256, (2, PROMPT)).repeat_interleave(2, 0), []
    for prompt, count, advantage in zip(prompts, LENGTHS, [0.7, -0.7, 1.5, -1.5], strict=True):
        ids = torch.cat([prompt, torch.randint(256, (count,))])
        with torch.no_grad():
            scores = (model(ids[None]).logits[0, :-1] / 0.8).log_softmax(-1)
        own = F.pad(scores.gather(1, ids[1:, None])[:, 0], (1, 0))
        names = losses.ROLLOUT, losses.OLD, losses.REFERENCE
        features = {name: own + 0.5 * torch.randn_like(own) for name in names}
        features[losses.ADVANTAGE] = torch.full_like(own, advantage)
        examples.append(Example(ids, torch.arange(len(ids)) >= PROMPT, features))
    return examples


def gradient(loss, model):
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(model.parameters()))])


@pytest.mark.slow
@pytest.mark.parametrize("several_updates", [False, True])
def test_the_grpo_loss_and_its_gradient_equal_trls(tmp_path, several_updates):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    model = tiny.model().requires_grad_()
    examples = answers(model)
    if not several_updates:
        for example in examples:
            del example.features[losses.OLD]
    objective = LearnerObjective(losses.Grpo(0.8, (0.2, 0.28), 0.1, 1.5))
    total, count, metrics = objective(Learner(model), collate(examples))
    ours = gradient(total / count, model)
    assert (metrics["clipped"] > 0) == several_updates

    settings = {"temperature": 0.8, "epsilon": 0.2, "epsilon_high": 0.28, "loss_type": "dapo"}
    settings |= {"vllm_importance_sampling_mode": "token_truncate", "use_bias_correction_kl": True}
    settings |= {"vllm_importance_sampling_clip_max": 1.5, "use_cpu": True, "bf16": False}
    model, tokenizer = tiny.model().requires_grad_(), tiny.tokenizer()
    trainer = GRPOTrainer(
        model,
        length,
        GRPOConfig(str(tmp_path), report_to="none", **settings),
        Dataset.from_dict({"prompt": ["a"] * 8}),
        processing_class=tokenizer,
    )
    trainer.beta, trainer.use_vllm, trainer.current_gradient_accumulation_steps = 0.1, True, 1

    def padded(rows):
        return torch.nn.utils.rnn.pad_sequence([row[PROMPT:] for row in rows], batch_first=True)

    names = {losses.ROLLOUT: "sampling", losses.OLD: "old", losses.REFERENCE: "ref"}
    inputs = {
        f"{names[name]}_per_token_logps": padded([x.features[name] for x in examples])
        for name in names.keys() & examples[0].features.keys()
    }
    inputs |= {
        "prompt_ids": torch.stack([x.input_ids[:PROMPT] for x in examples]),
        "prompt_mask": torch.ones(4, PROMPT, dtype=torch.long),
        "completion_ids": padded([x.input_ids for x in examples]),
        "completion_mask": padded([x.loss_mask.long() for x in examples]),
        "advantages": torch.stack([x.features[losses.ADVANTAGE][0] for x in examples]),
        "num_items_in_batch": torch.tensor(float(sum(LENGTHS))),
    }
    theirs = trainer.compute_loss(trainer.model, inputs)
    torch.testing.assert_close(total / count, theirs)
    torch.testing.assert_close(ours, gradient(theirs, model), atol=1e-5, rtol=1e-3)


def test_the_distillation_loss_is_the_kl_from_the_policy_to_the_teacher():
    model, teacher = tiny.model().requires_grad_(), tiny.model("qwen3", hidden_size=64)
    batch = collate(examples := answers(model))
    batch = replace(batch, features={**batch.features, TEACHER: final_states(teacher, batch)})
    total = LearnerObjective(losses.ReverseKl(Head.of(teacher)))(Learner(model), batch).sum_loss
    expected = 0
    for ids in (example.input_ids[None] for example in examples):
        q, p = (m(ids).logits[0, PROMPT - 1 : -1].log_softmax(-1) for m in (model, teacher))
        expected += F.kl_div(p, q, reduction="sum", log_target=True)
    torch.testing.assert_close(total, expected)
    both = gradient(total, model), gradient(expected, model)
    torch.testing.assert_close(*both, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("method", tiny.METHODS)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_policys_gradient_is_the_same_with_the_draft_training_and_without(
    method, checkpointing
):
    model = tiny.model().requires_grad_().train()
    if checkpointing:
        model.activation_checkpointing_enable({"use_reentrant": False})
    examples, draft, found = answers(model), tiny.draft(model, None, method), []
    batches, loss = [collate(examples[:2]), collate(examples[2:])], losses.Grpo(kl=0.1)
    both = LearnerObjective(loss, partial(objective_for, draft, model))
    for learner in (Learner(model), Learner(model, draft)):
        figures = backward_step(learner, both, batches, 0.01)
        found.append(torch.cat([p.grad.flatten() for p in model.parameters()]))
    assert torch.equal(*found)
    assert min(figures["grad_norm"], figures["draft_grad_norm"]) > 0.01  # Both were clipped.


def test_the_draft_reads_each_tokens_own_states_where_a_shared_prompt_ran_once():
    model = tiny.model().requires_grad_()
    batch = collate(examples := answers(model))
    taps = states_for_both(model, batch, (1, 3))[1].features["taps"]
    layers = [model(x.input_ids[None], output_hidden_states=True).hidden_states for x in examples]
    assert batch.prefixes
    assert not taps.requires_grad
    expected = torch.cat([torch.stack([own[1][0], own[3][0]], 1) for own in layers])
    torch.testing.assert_close(taps, expected, atol=1e-4, rtol=1e-4)


@given(st.lists(st.floats(-100, 100), min_size=2, max_size=9))
def test_advantages_are_standard_scores_and_zero_where_the_rewards_are_equal(rewards):
    groups = torch.tensor([rewards, [rewards[0]] * len(rewards)], dtype=torch.float64)
    varied, equal = losses.group_advantages(groups)
    expected = (groups[0] - groups[0].mean()) / (groups[0].std() + 1e-4)
    torch.testing.assert_close(varied, expected.float())
    assert not equal.any()


@pytest.mark.parametrize(
    ("text", "expected", "reward"),
    [
        ("So it costs $1,250.00.", "5 * 250 = 1250\n#### 1,250", 1),
        ("It is 12 or 13", 12, 0),
        ("12, 87 or 45: \\boxed{87}, of 3", "87", 1),
        ("#### -4", "-4", 1),
        ("It is 7-4", "-4", 0),
        ("It is .5", "0.5", 1),
        ("\\boxed{\\frac{1}{2}}", "\\boxed{\\frac{1}{2}}", 1),
        ("It is 0.00001", 1e-5, 1),
        ("It is 1250", "1.25E+03", 1),
        ("#### 3,4", "\\boxed{3,4}", 1),
        ("Not Paris", "Paris", 0),
        ("", "0", 0),
    ],
)
def test_an_exact_answer_is_the_final_one(text, expected, reward):
    assert exact_answer([text, [{"content": text}]], [expected] * 2) == [reward] * 2


@pytest.mark.parametrize("expected", ["0,5", "1.250,00", "1 250"])
def test_a_number_in_a_local_format_is_refused(expected):
    with pytest.raises(ValueError, match="ambiguous"):
        exact_answer(["1"], [expected])


def test_format_and_length_rewards():
    assert format_match(["<a>\n1</a> ", "<a>1</a> more"], "<a>.*</a>") == [1, 0]
    assert length([[0] * n for n in (2, 4, 6, 9)], tokens=4) == [0.5, 1, 0.5, 0]
