"""`paceline pack` and `paceline train`."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from peft import PeftModel
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import tiny
from invoking import assert_refused, paceline
from paceline import pipelines
from paceline.pipelines.recipe_file import read_recipe
from paceline.seqpack import InputError, load_examples

RECIPES = sorted((Path(__file__).parent.parent / "recipes").glob("*.yaml"))
RECIPE = """\
model: model
data: train.jsonl
steps: 6
capacity: 256
learning_rate: 1e-3
save_every: 2
eval_every: 3
"""
LORA = ["lora.rank=4", "lora.dropout=0.1"]


def write_chats(path, count, seed=0):
    rows = [{"question": q, "answer": q.split(" has")[0]} for q in tiny.questions(count, seed)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def recipe(tmp_path):
    tiny.save(tmp_path / "model", num_hidden_layers=2)
    write_chats(tmp_path / "train.jsonl", 40)
    (tmp_path / "sft.yaml").write_text(RECIPE)
    return tmp_path / "sft.yaml"


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def test_pack_counts_what_the_chat_template_gives(recipe):
    folder, tokenizer = recipe.parent, tiny.tokenizer()
    rows = [json.loads(line) for line in (folder / "train.jsonl").read_text().splitlines()]
    chats = [
        [
            {"role": "user", "content": row["question"]},
            {"role": "assistant", "content": row["answer"]},
        ]
        for row in rows
    ]
    tokens = sum(map(len, tokenizer.apply_chat_template(chats)["input_ids"]))
    result = paceline("pack", folder / "train.jsonl", "--model", folder / "model", "--json")
    packing = json.loads(result.stdout)
    assert (packing["examples"], packing["tokens"]) == (40, tokens)
    assert packing["supervised_tokens"] == sum(len(row["answer"]) + 1 for row in rows)
    assert (packing["bins"], packing["efficiency"]) == (1, tokens / 4096)
    assert sum(bar["examples"] for bar in packing["histogram"]) == 40


def test_pack_shows_the_trained_text_as_text_and_counts_what_is_too_long(recipe, monkeypatch):
    data = recipe.parent / "a.json"
    data.write_text(json.dumps([{"q": "[bold]é", "a": "世\x1b[2J"}, {"q": "x" * 1100, "a": "y"}]))
    command = ["pack", data, "--model", recipe.parent / "model", "--show", 5]
    assert_refused(paceline(*command), "has the columns ['q', 'a']")
    command += ["--column", "prompt=q", "--column", "completion=a"]
    shown = paceline(*command).stdout
    assert "[bold]é<|end|><|start|>assistant\n⟦世\\x1b[2J<|end|>⟧" in shown
    assert "Samples over 1,024 tokens, left out (overlong=split): 1" in shown
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "\x1b[32m世\\x1b[2J<|end|>\x1b[0m" in paceline(*command).stdout


@pytest.mark.parametrize("overrides", [[], LORA], ids=["full", "lora"])
def test_the_export_has_the_evaluated_loss_in_transformers(recipe, tmp_path, overrides):
    out, held = tmp_path / "out", write_chats(tmp_path / "held.jsonl", 5, seed=1)
    (tmp_path / "model" / "preprocessor_config.json").write_text("{}")
    result = paceline("train", recipe, "--out", out, f"eval_data={held}", *overrides, "--json")
    lines = metrics(out)
    assert (out / "model" / "preprocessor_config.json").exists()
    assert [line["step"] for line in lines] == [1, 2, 3, 4, 5, 6]
    assert [line["step"] for line in lines if "eval_loss" in line] == [3, 6]
    assert json.loads(result.stdout)["eval_loss"] == pytest.approx(lines[-1]["eval_loss"], rel=1e-4)
    assert lines[-1]["eval_loss"] < lines[0]["initial_eval_loss"] - 0.1
    board = EventAccumulator(str(out / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in board] == pytest.approx([line["loss"] for line in lines])

    examples = load_examples(held, AutoTokenizer.from_pretrained(out / "model"))
    models = [AutoModelForCausalLM.from_pretrained(out / "model")]
    if overrides:
        base = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
        models.append(PeftModel.from_pretrained(base, out / "adapter"))
    for model in models:
        total = sum(
            model(e.input_ids[None], labels=e.input_ids.where(e.loss_mask, -100)[None]).loss.item()
            * n
            for e, n in zip(examples, examples.scored_lengths, strict=True)
        )
        assert total / examples.scored_lengths.sum() == pytest.approx(
            lines[-1]["eval_loss"], rel=1e-4
        )


@pytest.mark.parametrize("overrides", [[], LORA], ids=["full", "lora"])
def test_a_stopped_run_resumes_to_the_uninterrupted_runs_bits(recipe, tmp_path, overrides):
    def stop(stage, done=None, note=""):
        if note.startswith("step 5"):
            raise KeyboardInterrupt

    overrides = [*overrides, "rows_per_step=4"]  # past the end of the first pass
    whole, stopped = tmp_path / "whole", tmp_path / "stopped"
    pipelines.train(recipe, whole, overrides)
    with pytest.raises(KeyboardInterrupt):
        pipelines.train(recipe, stopped, overrides, progress=stop)
    assert not (stopped / "model").exists()
    assert pipelines.train(recipe, stopped, overrides).resumed_from == 4
    assert pipelines.train(recipe, stopped, overrides).resumed_from == 6
    weights = [load_file(folder / "model" / "model.safetensors") for folder in (whole, stopped)]
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    timeless = [[line | {"tokens_per_second": 0} for line in metrics(f)] for f in (whole, stopped)]
    assert timeless[0] == timeless[1]


def test_the_loss_of_a_step_is_the_mean_over_its_tokens_however_they_are_split(recipe, tmp_path):
    write_chats(tmp_path / "train.jsonl", 6)
    losses = []
    for capacity, rows in [(1024, 1), (128, 6)]:
        settings = [f"capacity={capacity}", f"rows_per_step={rows}", "steps=3"]
        pipelines.train(recipe, tmp_path / str(rows), settings)
        losses.append([line["loss"] for line in metrics(tmp_path / str(rows))])
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


def test_an_earlier_run_is_replaced_only_on_request(recipe, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    out = tmp_path / "out"
    command = ["train", recipe, "--out", out, "steps=1"]
    assert paceline(*command).exit_code == 0
    assert_refused(paceline(*command, "seed=1"), "differs in seed")
    assert_refused(paceline(*command, "model=~/out/model", "--overwrite"), "its own input")
    with FileLock(out / ".paceline-lock"):
        assert_refused(paceline(*command), "Another run")
    assert json.loads(paceline(*command, "steps=2", "--json").stdout)["resumed_from"] == 1
    assert_refused(paceline(*command), "past 1")
    rows = (tmp_path / "train.jsonl").read_text()
    (tmp_path / "train.jsonl").write_text(rows + "\n")  # The tokens are the same.
    assert paceline(*command, "steps=2").exit_code == 0
    (out / "checkpoint.safetensors").write_text("cut short")
    assert_refused(paceline(*command), "is damaged")
    write_chats(tmp_path / "train.jsonl", 41)
    assert_refused(paceline(*command), "differs in data")
    assert paceline(*command, "--overwrite").exit_code == 0
    assert len(metrics(out)) == 1
    assert_refused(paceline("train", recipe, "--out", tmp_path, "--overwrite"), "holds other files")


def test_a_folders_evaluation_file_is_not_trained_on(recipe, tmp_path):
    (tmp_path / "data").mkdir()
    _, held = (write_chats(tmp_path / "data" / f"{n}.jsonl", n, n) for n in (7, 3))
    result = pipelines.train(recipe, tmp_path / "out", [f"data={held.parent}", f"eval_data={held}"])
    assert (result.examples, result.eval_examples) == (7, 3)
    with pytest.raises(InputError, match="would count as data"):
        pipelines.train(recipe, held.parent / "out", [f"data={held.parent}"])


def test_a_tokenizer_that_is_missing_or_too_large_is_refused(recipe, tmp_path):
    command = ["train", recipe, "--out", tmp_path / "out"]
    tiny.save(tmp_path / "model", "qwen3", vocab_size=257, eos_token_id=None)
    assert_refused(paceline(*command), "embeddings for only 257")
    for path in (tmp_path / "model").glob("tokenizer*"):
        path.unlink()
    assert_refused(paceline(*command), "has no tokenizer")


def test_an_export_that_lost_what_was_trained_is_reported(recipe, tmp_path, monkeypatch):
    def save_original(model, folder):
        shutil.copytree(tmp_path / "model", folder)

    monkeypatch.setattr(PreTrainedModel, "save_pretrained", save_original)
    result = paceline("train", recipe, "--out", tmp_path / "out", "--json")
    assert "raised the held-out loss" in result.stderr
    before = metrics(tmp_path / "out")[0]["initial_eval_loss"]
    assert json.loads(result.stdout)["eval_loss"] == pytest.approx(before)


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("learning_rat=1", "no key learning_rat. The nearest is learning_rate"),
        ("lora.rnk=1", "The nearest is lora.rank"),
        ("data=~nobody-here/a.json", "Cannot read"),
        ("steps=0", "steps is 0"),
        ("steps", "not key=value"),
        ("kind=dpo", "kind is 'dpo'"),
        ("capacity=16", "Samples over 16 tokens, left out"),
        ("lora.targets=[q_proj,v_prj]", "has v_prj"),
        ("lora.targets=lm_head", "the head"),
    ],
)
def test_a_bad_setting_gets_one_message_and_no_output(recipe, tmp_path, override, cause):
    assert_refused(paceline("train", recipe, "--out", tmp_path / "out", override), cause)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_reads_the_same_however_it_was_saved(recipe, encoding):
    clean = read_recipe(recipe)
    recipe.write_bytes(RECIPE.replace("\n", "\r\n\r\n").encode(encoding))
    assert read_recipe(recipe) == clean
    assert clean.learning_rate == 0.001
    assert read_recipe(recipe, ["epochs=2"]).steps is None


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (RECIPE + "steps: 7", "duplicate key steps"),
        (RECIPE + "lora:\n\trank: 4", "line 9"),
        (RECIPE + "epochs: 2", "steps or epochs, not both"),
        ("- a", "keys and values"),
        ("", "The key model is missing"),
    ],
)
def test_a_broken_recipe_gets_its_cause(recipe, text, cause):
    recipe.write_text(text)
    with pytest.raises(InputError, match=cause):
        read_recipe(recipe)


@pytest.mark.parametrize("path", RECIPES, ids=lambda path: path.name)
def test_each_shipped_recipe_is_valid(path):
    assert read_recipe(path).kind == path.name.split("-")[0]


@pytest.mark.slow
def test_the_cpu_recipe_teaches_smollm2_its_answers(tmp_path, command):
    [recipe] = [path for path in RECIPES if path.name == "sft-cpu.yaml"]
    [result] = command("train", recipe, "--out", tmp_path, "steps=8")
    assert result["eval_loss"] < metrics(tmp_path)[0]["initial_eval_loss"] / 2


def test_a_mixture_of_experts_trains_to_the_same_bits_twice(recipe):
    model = tiny.save(recipe.parent / "experts", "qwen3_moe", num_experts_per_tok=4)
    weights = []
    for name in "ab":
        pipelines.train(recipe, recipe.parent / name, [f"model={model}", "capacity=1024"])
        weights.append(load_file(recipe.parent / name / "checkpoint.safetensors"))
    torch.testing.assert_close(*weights, atol=0, rtol=0)
