"""`paceline train` with rollouts."""

import json
from itertools import product

import pytest
import torch
from safetensors.torch import load_file

import tiny
from invoking import assert_refused, paceline
from paceline import pipelines
from paceline.pipelines import rollouts
from paceline.pipelines.experience import GrpoExperience
from paceline.pipelines.policy import Policy
from paceline.pipelines.recipe_file import read_recipe
from paceline.pipelines.tasks import Tasks
from paceline.specdecode import Completion
from paceline.train import policy_losses as losses
from serving import FileTransport, cpu_environment, needs_vllm

RECIPE = """\
kind: grpo
model: model
data: prompts.jsonl
steps: 3
rewards: judge.py:low
rollout: {prompts: 2, group_size: 4, max_new_tokens: 6, temperature: 0.8}
learning_rate: 1e-3
eval_examples: 2
"""
JUDGE = """\
import os

def low(completion_ids, **_):
    return [sum(token < 128 for token in ids) / len(ids) for ids in completion_ids]

async def faulty(prompts, completions, trainer_state, number, log_metric, **others):
    log_metric("seen", len(prompts))
    assert all(isinstance(x, str) for x in prompts + completions)
    if (fault := os.environ.get("FAULT")) and trainer_state.global_step == 2:
        with open(os.environ["SEEN"], "a") as file:
            print(number[-1], file=file)
        with open(os.environ["SEEN"]) as file:
            bad = int(file.readline())
        return [eval(fault) if n == bad else 0 for n in number]
    return low(**others)
"""
INT8 = ["quant.format=int8"]
DRAFT = ["draft.first_answers=8", "draft.first_steps=2", "draft.adaptive=false"]
GAP = 1e-4


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    tiny.save(tmp_path / "model", "mistral")
    questions = (f"<b>{number}</b>" for number in range(1, 61))
    rows = ({"question": q, "number": n} for n, q in enumerate(questions, 1))
    (tmp_path / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "judge.py").write_text(JUDGE)
    (tmp_path / "grpo.yaml").write_text(RECIPE)
    return tmp_path / "grpo.yaml"


def run(recipe, *overrides, out="out"):
    pipelines.train(recipe, recipe.parent / out, overrides)
    return list(map(json.loads, (recipe.parent / out / "metrics.jsonl").read_text().splitlines()))


def test_a_run_learns_and_ends_with_a_target_and_a_draft_to_serve(recipe):
    larger = ["steps=10", "rollout.prompts=8", "rollout.group_size=8", "learning_rate=3e-3"]
    lines, out = run(recipe, *INT8, *DRAFT, *larger), recipe.parent / "out"
    assert sum(line["reward"] for line in lines[-3:]) > sum(x["reward"] for x in lines[:3]) + 0.3
    phases = {f"seconds/{x}" for x in ("rollout", "reward", "reference", "train", "refit")}
    assert all(line[key] > 0 for line in lines for key in {"draft_loss", "reward/low", *phases})
    assert "eagle3" in pipelines.serve_command(out)[4]
    held_out = Tasks.read(read_recipe(recipe), pipelines.output.Optimized.open(out).source).held_out
    answers = pipelines.generate(out, [x.prompt for x in held_out], max_new_tokens=6)
    shares = [sum(token < 128 for token in x.token_ids) / len(x.token_ids) for x in answers]
    assert sum(shares) / 2 == pytest.approx(lines[-1]["eval_reward"])
    page = (out / "report.html").read_text()
    assert (page.count("<svg"), page.count("&lt;b&gt;"), page.count("<b>")) == (6, 2, 0)


@pytest.mark.parametrize(
    "way",
    [
        [],
        ["lora.rank=4", "loss.kl=0.1"],
        [*INT8, "loss.kl=0.1", "loss.updates=2", *DRAFT, "draft.method=dspark"],
        ["quant.format=int4", "quant.group_size=32", "quant.keep=model.*.down_proj", "lora.rank=4"],
    ],
    ids=str,
)
def test_after_every_refit_the_engines_log_probabilities_are_the_trainers(recipe, way):
    lines = run(recipe, *way)
    assert max(line["log_prob_gap"] for line in lines) < GAP
    if "lora.rank=4" in way and "loss.kl=0.1" in way:
        assert lines[0]["kl"] < 1e-6 < lines[-1]["kl"]
    assert any(line["clipped"] for line in lines) == ("loss.updates=2" in way)


def test_the_engine_follows_a_policy_whose_checkpoint_is_bfloat16(recipe):
    tiny.save(recipe.parent / "model", "mistral", dtype=torch.bfloat16)
    assert max(line["log_prob_gap"] for line in run(recipe, *INT8)) < GAP


def test_a_refit_that_skips_a_layer_shows_in_the_gap(recipe, monkeypatch):
    weights, stale = Policy.weights, {}

    def skipping(policy):
        for name, x in weights(policy):
            yield name, stale.setdefault(name, x.clone()) if "3.mlp.down_proj" in name else x

    monkeypatch.setattr(Policy, "weights", skipping)
    first, second = run(recipe, *INT8, "steps=2")
    assert first["log_prob_gap"] < GAP < second["log_prob_gap"] / 10


@pytest.mark.parametrize(("fault", "cause"), [("1 / 0", "ZeroDivision"), ("float('nan')", "nan")])
def test_a_faulty_reward_names_its_sample_and_the_run_resumes_to_the_same_bits(
    recipe, monkeypatch, fault, cause
):
    way = [*INT8, *DRAFT, f"rewards={recipe.parent}/judge.py:faulty", "loss.kl=0.1", "steps=4"]
    whole, seen = run(recipe, *way, out="whole"), recipe.parent / "seen"
    assert whole[0]["reward/seen"] == 8
    with monkeypatch.context() as patch:
        patch.setenv("FAULT", fault)
        patch.setenv("SEEN", str(seen))
        stopped = paceline("train", recipe, "--out", recipe.parent / "out", *way, "save_every=1")
    assert_refused(stopped, f"prompts.jsonl, line {seen.read_text().split()[0]}.")
    assert cause in stopped.stderr
    parts = run(recipe, *way, "eval_every=1")
    for key in ("loss", "reward", "acceptance_length", "draft_loss"):
        assert [line[key] for line in parts] == [line[key] for line in whole]
    for name in ("checkpoint.safetensors", "target/model.safetensors", "draft/model.safetensors"):
        both = (load_file(recipe.parent / folder / name) for folder in ("out", "whole"))
        torch.testing.assert_close(*both, atol=0, rtol=0)


def test_a_frozen_draft_stays_as_it_started_and_a_trained_one_does_not(recipe):
    for out, trains in (("frozen", False), ("trained", True)):
        run(recipe, *DRAFT, f"draft.train={trains}", "steps=1", out=out)
        files = (recipe.parent / out / x / "model.safetensors" for x in ("draft", "first-draft"))
        assert torch.equal(*(load_file(file)["fc.weight"] for file in files)) != trains


@pytest.mark.parametrize(
    "way", [["teacher=TEACHER", "learning_rate=3e-3"], ["quant.format=fp8", "learning_rate=1e-5"]]
)
def test_distillation_measures_the_kl_to_its_teacher(recipe, way):
    teacher = tiny.save(recipe.parent / "teacher", "qwen3", initializer_range=0.02)
    way = [setting.replace("TEACHER", str(teacher)) for setting in way]
    lines = run(recipe, "kind=distill", "rewards=[]", "steps=8", *way)
    assert "reward" not in lines[0]
    if "teacher" in way[0]:
        assert 0 < lines[-1]["loss"] < 0.8 * lines[0]["loss"]
    else:  # Its own original is close, but not the same.
        assert all(1e-5 < line["loss"] < 0.1 for line in lines)


@pytest.mark.parametrize(("train_on_cut", "kl"), list(product([True, False], [0, 0.1])))
def test_equal_groups_and_cut_answers_are_handled_as_stated(recipe, monkeypatch, train_on_cut, kl):
    settings = ["rollout.group_size=2", f"loss.train_on_cut={train_on_cut}", f"loss.kl={kl}"]
    model = tiny.model()
    trainee = pipelines.trainee.Trainee(None, model, None, "")
    policy = Policy(trainee, pipelines.policy.QuantPolicyWorker(model, None), False)
    experience = GrpoExperience(read_recipe(recipe, settings), policy)
    answers = [Completion(0, [1], [2] * n, logprobs=[-1.0] * n) for n in (1, 2, 3, 6)]
    cut = [False, False, False, True]

    [batch] = experience.batches(answers, [0.1, 0.1, 1, 0], cut)
    assert batch.scored_lengths == (1, 2) * bool(kl) + (3,) + (6,) * train_on_cut
    mean = batch.features[losses.ADVANTAGE][batch.scored].mean()
    assert mean == pytest.approx(0.5**0.5 * ((3 - 6) / 12 if train_on_cut else 3 / 6), rel=1e-3)
    [batch] = experience.batches(answers, [0.1, 0.1, 3, 3], [True] * 4)
    assert not batch.features[losses.ADVANTAGE].any()


def test_the_generated_task_has_right_answers_and_holds_prompts_out(recipe):
    given = read_recipe(recipe, ["data=generated:largest", "eval_examples=100"])
    tasks = Tasks.read(given, pipelines.source.Source.open(given.model))
    assert not {x.shown for x in tasks.train} & {x.shown for x in tasks.held_out}
    for task in tasks.held_out:
        numbers = task.shown.split(":")[1].replace(" or", ",").rstrip("?").split(",")
        assert int(task.columns["answer"]) == max(map(int, numbers))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["rewards=exact"], "There is no reward 'exact'"),
        (["rewards=missing.py:low"], "Cannot load the reward"),
        (["rewards=exact_answer"], "its row has no answer"),
        (["rewards=[]"], "rewards is []"),
        (["rollout.group_size=1"], "at least 2"),
        (["rollout.temprature=1"], "The nearest is rollout.temperature"),
        (["rollout.max_new_tokens=1024"], "No prompt leaves room"),
        (["rollout.gpus=[1]", "rollout.engine=embedded"], "rollout.gpus is for vLLM"),
        (["kind=distill"], "Name a teacher"),
    ],
)
def test_a_mistake_is_named(recipe, settings, cause):
    assert_refused(paceline("train", recipe, "--out", recipe.parent / "out", *settings), cause)


@pytest.mark.slow
@needs_vllm
def test_vllm_rolls_out_sleeps_and_takes_the_quantized_policy_and_its_draft(recipe, monkeypatch):
    folder, calls, request = recipe.parent, [], rollouts.VllmServer.request
    run(recipe, *DRAFT, "steps=1", out="first")
    way = [*INT8, "steps=2", f"draft.start={folder}/first/first-draft"]
    for name, value in cpu_environment(folder / "plugin").items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("CXX")
    monkeypatch.setattr(rollouts, "transfer", lambda _: ("files", FileTransport(folder)))

    def noted(server, path, *others, **options):
        calls.append(path)
        return request(server, path, *others, **options)

    monkeypatch.setattr(rollouts.VllmServer, "request", noted)
    lines = run(recipe, *way, "rollout.engine=vllm")
    assert max(line["log_prob_gap"] for line in lines) < 10 * GAP
    counted = ["start_weight_update", "start_draft_weight_update", "sleep?level=1", "wake_up"]
    assert list(map(calls.count, counted)) == [3, 3, 2, 2]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "way", [INT8, ["quant.format=fp8", "lora.rank=4"], ["lora.rank=4"]], ids=str
)
def test_on_cuda_the_engine_follows_the_trainer_within_rounding(recipe, monkeypatch, way):
    monkeypatch.delenv("CXX")
    lines = run(recipe, *way, *DRAFT, "loss.kl=0.1", "rollout.engine=embedded")
    assert max(line["log_prob_gap"] for line in lines) < 0.15
