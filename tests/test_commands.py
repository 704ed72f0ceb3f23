import json
import subprocess
import sys

import pytest
from safetensors.torch import load_file, save_file

import tiny
from invoking import assert_refused, paceline

DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}


@pytest.fixture
def model(tmp_path):
    return tiny.save(tmp_path / "model")


def test_help_does_not_import_torch():
    code = "import sys, paceline.cli; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (None, [], "No such file"),
        ("", [], "is empty"),
        ('{"query": "x"}', [], "line 1 has the columns ['query']"),
        ('{"prompt": "a"}\n{"question": "a"}', [], "1 of the 3 different prompts"),
        (
            '{"prompt": "a"}\n{"prompt": "b"}\n{"prompt": "c"}',
            ["--budget", "5s"],
            "too short to train",
        ),
        ('{"prompt": "a"}\n{"prompt": "b"}\n{"prompt": "c"}', ["--budget", "0s"], "above zero"),
        (
            '{"prompt": "a"}\n{"prompt": "b"}\n{"prompt": "c"}',
            ["--budget", "10"],
            "not a time with a unit",
        ),
    ],
)
def test_bad_input_gets_one_message_and_no_output(tmp_path, model, content, options, cause):
    data, out = tmp_path / "prompts.jsonl", tmp_path / "out"
    if content is not None:
        data.write_text(content)
    assert_refused(paceline("optimize", model, "--data", data, "--out", out, *options), cause)
    assert not out.exists()


def drop_a_weight(model):
    weights = load_file(model / "model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, model / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda model: model.rename(model.with_name("moved")), "neither a folder nor"),
        (lambda model: (model / "config.json").unlink(), "has no config.json"),
        (lambda model: (model / "config.json").write_text("{"), "Cannot read the model"),
        (lambda model: (model / "chat_template.jinja").unlink(), "no chat template"),
        (lambda model: (model / "model.safetensors").unlink(), "no safetensors"),
        (lambda model: (model / "model.safetensors").write_text("x"), "Cannot read the weights"),
        (lambda model: tiny.config("mixtral").save_pretrained(model), "is a mixtral model"),
        (
            lambda model: tiny.config(vocab_size=300).save_pretrained(model),
            "Cannot read the weights",
        ),
        (
            lambda model: tiny.config(rope_parameters=DYNAMIC).save_pretrained(model),
            "dynamic rotary",
        ),
        (drop_a_weight, "such as model.norm.weight"),
    ],
)
def test_an_unusable_model_gets_one_message_and_no_output(tmp_path, model, damage, cause):
    damage(model)
    assert_refused(paceline("optimize", model, "--out", tmp_path / "out"), cause)
    assert not (tmp_path / "out").exists()


def test_a_quantized_model_is_not_quantized_again(tmp_path, folder):
    result = paceline("optimize", folder / "target", "--out", tmp_path / "out")
    assert_refused(result, "already quantized")


@pytest.mark.parametrize("options", [[], ["--overwrite"]])
def test_an_out_that_holds_something_else_is_left_untouched(model, options):
    before = {path: path.read_bytes() for path in model.iterdir()}
    assert_refused(paceline("optimize", model, "--out", model, *options), "holds other files")
    assert {path: path.read_bytes() for path in model.iterdir()} == before


def test_generate_answers_in_order_whatever_the_batch_or_draft(tmp_path, folder):
    data = tiny.write_questions(tmp_path / "prompts.jsonl", 6)
    common = ["generate", folder, "--data", data, "--limit", 4, "--max-new-tokens", 12, "--json"]
    output = paceline(*common, "--batch-size", 3).stdout
    assert output == paceline(*common, "--no-draft").stdout
    rows = [json.loads(line) for line in output.splitlines()]
    assert [row["prompt"] for row in rows] == tiny.questions(6)[:4]
    for row in rows:
        assert row["text"] == tiny.tokenizer().decode(row["token_ids"], skip_special_tokens=True)


def test_streamed_text_is_the_answer_with_control_characters_spelled_out(folder):
    common = ["generate", folder, "Hi", "--temperature", 2, "--seed", 0, "--max-new-tokens", 100]
    text = json.loads(paceline(*common, "--json").stdout)["text"]
    controls = {c: f"\\x{c:02x}" for c in [*range(9), *range(11, 32), *range(127, 160)]}
    assert paceline(*common).stdout == text.translate(controls) + "\n" != text + "\n"


def test_generate_names_what_is_wrong_with_its_folder(tmp_path, folder):
    assert_refused(paceline("generate", folder), "either a PROMPT or --data")
    assert_refused(paceline("generate", tmp_path, "Hi"), "no readable paceline.json")
    (folder / "draft" / "model.safetensors").write_text("cut short")
    assert_refused(paceline("generate", folder, "Hi"), "are damaged")
    (folder / "paceline.json").write_text('{"format_version": 2}')
    assert_refused(paceline("generate", folder, "Hi"), "newer Paceline")
