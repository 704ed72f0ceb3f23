"""`paceline draft`, and the `draft` recipe."""

import json
import shlex
from itertools import count
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

import tiny
from invoking import assert_refused, paceline
from paceline import pipelines
from paceline.draft import load_draft, save_draft
from paceline.pipelines import drafting
from paceline.pipelines.answers import Answers
from paceline.pipelines.job import Job
from paceline.pipelines.output import Optimized
from paceline.pipelines.source import Source
from paceline.pipelines.student import Student
from paceline.quant import quantize, save_quantized
from paceline.seqpack import InputError

RECIPE = """\
kind: draft
model: model
data: prompts.jsonl
steps: 6
max_new_tokens: 12
capacity: 256
eval_every: 2
"""


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    """A model, prompts and a recipe in the working folder. Runs are short and uncompiled."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(drafting, "_MOST_EPOCHS", 2)
    tiny.save(tmp_path / "model", num_hidden_layers=2, max_position_embeddings=48)
    rows = [json.dumps({"question": f"{n}?", "answer": f"{n}, {n}."}) + "\n" for n in range(12)]
    (tmp_path / "prompts.jsonl").write_text("".join(rows))
    (tmp_path / "draft.yaml").write_text(RECIPE)


def run(*arguments):
    result = paceline(*arguments, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout), result.stderr


def draft(model, *options, out="out"):
    return run("draft", model, "--data", "prompts.jsonl", "--out", out, *options)


def train(*overrides, out="run"):
    return run("train", "draft.yaml", "--out", out, *overrides)[0]


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def save_adapter(tmp_path, **settings):
    config = LoraConfig(r=4, init_lora_weights=False, **{"target_modules": "all-linear"} | settings)
    adapted = get_peft_model(Source.open("model").load(), config)
    adapted.save_pretrained(tmp_path / "adapter")
    return adapted


@pytest.mark.slow
def test_a_draft_alone_picks_a_budget_says_its_data_is_too_little_and_can_be_run(tmp_path):
    report, log = draft("model", "--method", "dspark", "--template-argument", "opening=So")
    assert log.startswith(f"Budget: {report['budget_seconds'] // 60:.0f}m")
    assert "held-out acceptance" in log
    assert report["training"]["too_little_data"].endswith("Give it more prompts.")
    assert report["training"]["too_little_data"] in log
    assert {p.name for p in (tmp_path / "out").iterdir()} == {
        "draft",
        "paceline.json",
        "report.json",
    }
    words = shlex.split(Optimized.open("out").serve_command)
    assert (words[2], words[-3]) == (str(tmp_path / "model"), '{"opening": "So"}')

    prompt = torch.tensor(
        [tiny.tokenizer().encode("<|start|>user\nHi<|end|><|start|>assistant\nSo")]
    )
    expected = Source.open("model").load().generate(prompt, max_new_tokens=9)[0, prompt.shape[1] :]
    assert run("generate", "out", "Hi", "--max-new-tokens", 9)[0]["token_ids"] == expected.tolist()
    measured, _ = run("bench", "out", "--data", "prompts.jsonl", "--limit", 1, "--runs", 1)
    assert [stage["name"] for stage in measured["stages"]] == ["original", "engine", "draft"]


@pytest.mark.slow
def test_a_results_draft_is_refreshed_in_place_and_its_target_is_left_alone(tmp_path):
    result, target = (
        Optimized(tmp_path / "out", "original", 0, "dflash", {"opening": "So"}),
        Source.open("model").load(),
    )
    save_draft(tiny.draft(target, None, "dflash"), result.draft, result.target, target)
    quantize(target)
    save_quantized(target, result.target)
    tiny.tokenizer().save_pretrained(result.target)
    result.write_manifest()
    (result.folder / "report.html").write_text("of the old draft")
    before = {path: path.read_bytes() for path in result.target.iterdir()}
    old = load_draft(result.draft).fc.weight.clone()

    common = ["--out", "out", "--overwrite"]
    assert_refused(paceline("draft", "model", *common), "holds another target")
    draft(result.target, "--start", "out", "--overwrite", "--states-gb", 0)
    now = Optimized.open("out")
    assert (now.model, now.method, now.elsewhere) == ("original", "dflash", None)
    assert now.template_arguments == {"opening": "So"}
    assert (
        torch.cosine_similarity(old.flatten(), load_draft(now.draft).fc.weight.flatten(), 0) > 0.9
    )
    assert {path: path.read_bytes() for path in result.target.iterdir()} == before
    assert not (result.folder / "report.html").exists()


@pytest.mark.parametrize("settings", [{}, {"modules_to_save": ["lm_head"]}])
def test_an_adapter_is_merged_into_the_target_that_is_served(tmp_path, settings):
    adapted, tokens = save_adapter(tmp_path, **settings), torch.tensor(tiny.token_prompts(9))
    for name, parameter in adapted.named_parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * ("modules_to_save" in name)
    adapted.save_pretrained(tmp_path / "adapter")
    target = (
        train("model=adapter", "steps=1")["target"] if settings else draft("adapter")[0]["target"]
    )
    served = Source.open(target).load()
    torch.testing.assert_close(served(tokens).logits, adapted(tokens).logits, atol=1e-3, rtol=0)


def test_an_adapter_that_would_change_nothing_is_refused(tmp_path):
    save_adapter(tmp_path)
    file = tmp_path / "adapter" / "adapter_model.safetensors"
    save_file({f"other.{name}": value for name, value in load_file(file).items()}, file)
    assert_refused(paceline("draft", "adapter", "--out", "out"), "does not fit its base model")
    (tmp_path / "sft.yaml").write_text("{model: adapter, data: prompts.jsonl, lora: {rank: 2}}")
    assert_refused(paceline("train", "sft.yaml", "--out", "out"), "name the merged model")
    (tmp_path / "model").rename(tmp_path / "moved")
    assert_refused(paceline("draft", "adapter", "--out", "out"), "adapter_config.json")


@pytest.mark.parametrize(
    ("change", "options", "cause"),
    [
        ({"hidden_size": 64}, [], "hidden_size is 64"),
        ({"num_hidden_layers": 4}, [], "aux_hidden_state_layer_ids"),
        ({}, ["--method", "dflash"], "method of start is eagle3"),
    ],
)
def test_a_draft_to_start_from_must_fit(tmp_path, change, options, cause):
    other = tiny.model(**{"num_hidden_layers": 2} | change)
    save_draft(tiny.draft(other), "start", "other", other)
    assert_refused(paceline("draft", "model", "--out", "out", "--start", "start", *options), cause)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("family", "method"), [("qwen3_moe", "dflash"), ("gemma4", "eagle3")])
def test_experts_and_a_multimodal_gemma_get_a_draft(tmp_path, family, method):
    tiny.save(tmp_path / family, family)
    train(f"model={family}", f"method={method}", "states_gb=0", "loss=kl", "steps=12")
    first, *_, last = metrics(tmp_path / "run")
    assert last["loss"] < first["loss"]


def test_a_draft_may_join_a_quantized_target_but_not_replace_a_draft(tmp_path):
    pipelines.quantize(tiny.save("original"), "both", max_kl=1)
    arguments = "both/target", "both", False, None, {}, None, None
    assert Job.open(*arguments, joins=True).overwrite
    Path("both/draft").mkdir()
    with pytest.raises(InputError, match="--overwrite"):
        Job.open(*arguments, joins=True)


@pytest.mark.slow
def test_another_tools_quantized_checkpoint_is_a_target_with_its_rounded_weights(tmp_path):
    model, tokens = Source.open("model").load(), torch.tensor(tiny.token_prompts(9))
    quantize(model)
    save_quantized(model, "other")
    tiny.tokenizer().save_pretrained("other")
    config = json.loads((file := tmp_path / "other" / "config.json").read_text())
    config["quantization_config"]["config_groups"]["group_0"]["weights"]["dynamic"] = False
    file.write_text(json.dumps(config))
    served = Source.open("other").load_served()
    torch.testing.assert_close(served(tokens).logits, model(tokens).logits, atol=1e-4, rtol=0)
    assert train("model=other", "states_gb=0")["target"] == str(tmp_path / "other")

    file.write_text(json.dumps(config | {"quantization_config": {"quant_method": "awq"}}))
    assert_refused(paceline("draft", "other", "--out", "out"), "quantized with awq")


@pytest.mark.slow
def test_a_multimodal_gemmas_result_is_measured_beside_transformers(tmp_path):
    tiny.save(tmp_path / "gemma", "gemma4", max_position_embeddings=48)
    draft("gemma")
    measured, _ = run("bench", "out", "--data", "prompts.jsonl", "--limit", 1, "--runs", 1)
    assert measured["kl"] < 1e-5


def test_states_stay_within_their_size_and_the_rest_are_computed_to_the_same_loss(tmp_path):
    train(out="stored")
    train("states_gb=0", out="computed")
    train("states_gb=0.0001", out="mixed")
    stored, computed = metrics(tmp_path / "stored"), metrics(tmp_path / "computed")
    assert [m["loss"] for m in computed] == pytest.approx([m["loss"] for m in stored], rel=0.02)
    file = tmp_path / "mixed" / "answers.safetensors"
    assert 50_000 < Answers.load(file).stored_bytes <= 100_000
    assert file.stat().st_size < 110_000 < (tmp_path / "stored" / file.name).stat().st_size


@pytest.mark.parametrize("overrides", [["method=dspark"], ["answers=data", "data=chats.jsonl"]])
def test_resumed_equals_uninterrupted(tmp_path, overrides):
    (tmp_path / "chats.jsonl").write_text((tmp_path / "prompts.jsonl").read_text() * 2)
    whole = train(*overrides, out="whole")

    def stop(stage, done=None, note=""):
        if note.startswith("step 3 "):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pipelines.train("draft.yaml", "run", overrides, progress=stop)
    resumed = train(*overrides)
    assert (resumed["resumed_from"], resumed["acceptance_length"]) == (
        2,
        whole["acceptance_length"],
    )
    for name in ("draft/model.safetensors", "checkpoint.safetensors"):
        both = (load_file(tmp_path / folder / name) for folder in ("run", "whole"))
        torch.testing.assert_close(*both, atol=0, rtol=0)
    changed = paceline("train", "draft.yaml", "--out", "run", *overrides, "loss=l1")
    assert_refused(changed, "differs in loss")


def test_stored_answers_outlive_a_new_start_unless_they_would_differ(tmp_path):
    def stages(*overrides):
        seen = []
        pipelines.train(
            "draft.yaml", "run", overrides, overwrite=True, progress=lambda *a: seen.append(a[0])
        )
        return seen

    assert "Answering" in stages()
    assert "Answering" not in stages("learning_rate=1e-4", "capacity=99")
    assert "Answering" in stages("max_new_tokens=5")


@pytest.mark.parametrize("job", [train, lambda: draft("model", out="run")])
def test_the_best_weights_are_kept_not_the_last(tmp_path, monkeypatch, job):
    seen, calls = [], count()

    def second_is_best(student):
        seen.append(student.draft.fc.weight.detach().clone())
        return 2.0 if next(calls) == 1 else 1.0

    monkeypatch.setattr(Student, "acceptance_length", second_is_best)
    job()
    assert load_draft(tmp_path / "run" / "draft").fc.weight.equal(seen[1])
    assert not seen[1].equal(seen[2])
