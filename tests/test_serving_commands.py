"""`serve --print`, `doctor` and `bench`, with no server."""

import json
import shlex

import pytest
import torch

import tiny
from invoking import assert_refused, paceline
from paceline.specdecode import launching


def edit(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


def test_print_shows_the_tuned_line_with_further_flags_on_the_loopback(folder):
    words = shlex.split(
        paceline("serve", folder, "--port", 9, "--print", "-tp", 2, "--hos=::").stdout
    )
    config = {"method": "eagle3", "model": str(folder / "draft"), "num_speculative_tokens": 2}
    assert words[:4] == ["vllm", "serve", str(folder / "target"), "--speculative-config"]
    assert json.loads(words[4]) == config
    assert words[5:] == [
        "--max-model-len=-1",
        "--port",
        "9",
        "-tp",
        "2",
        "--hos=::",
        "--host",
        "127.0.0.1",
    ]


def test_refits_are_off_unless_asked_for_and_never_on_a_published_address(folder, monkeypatch):
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")
    assert launching.server_environment(None)["VLLM_SERVER_DEV_MODE"] == "0"
    asked = ["serve", folder, "--print", "--allow-refit", "nccl"]
    assert paceline(*asked).stdout.startswith("VLLM_SERVER_DEV_MODE=1 vllm serve")
    for host in ("0.0.0.0", "::", "", "trainer"):
        assert_refused(paceline(*asked, "--host", host), "replace the weights")


def test_without_a_gpu_vllm_is_refused_with_the_cause(folder, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert_refused(paceline("serve", folder), "No GPU is visible")
    assert_refused(paceline("generate", folder, "Hi", "--engine", "vllm"), "No GPU is visible")
    machine = paceline("doctor")
    assert (machine.exit_code, machine.stdout.count("Warning: No GPU")) == (0, 1)


def cut_short(file):
    file.write_bytes(file.read_bytes()[:-100])


def layer(**changes):
    return lambda config: config["transformer_layer_config"].update(changes)


ROPE = {"rope_type": "default", "rope_theta": 7.0}
FAULTS = [
    (lambda f: cut_short(f / "target/model.safetensors"), "are damaged"),
    (lambda f: cut_short(f / "draft/model.safetensors"), "are damaged"),
    (lambda f: (f / "draft/config.json").unlink(), "config.json"),
    (lambda f: edit(f / "draft/config.json", layer(vocab_size=300)), "vocab_size is 300"),
    (lambda f: edit(f / "draft/config.json", layer(hidden_size=64)), "hidden_size is 64"),
    (lambda f: edit(f / "draft/config.json", layer(rope_parameters=ROPE)), "draft's rotary"),
    (
        lambda f: edit(f / "target/config.json", lambda c: c.update(rope_parameters=ROPE)),
        "target's rotary",
    ),
    (
        lambda f: edit(f / "target/config.json", lambda c: c.update(num_hidden_layers=1)),
        "layer_ids",
    ),
]


@pytest.mark.parametrize(("spoil", "cause"), FAULTS)
def test_each_command_names_a_fault_in_the_pair_before_it_starts(folder, spoil, cause):
    assert paceline("doctor", folder).stdout.endswith("No problem found.\n")
    spoil(folder)
    assert_refused(paceline("generate", folder, "Hi"), cause)
    assert_refused(paceline("serve", folder, "--print"), cause)
    found = paceline("doctor", "--target", folder / "target", "--draft", folder / "draft", "--json")
    assert found.exit_code == 2
    assert cause in json.loads(found.stdout)["problems"][0]["message"]


def test_doctor_lists_every_mismatch_with_another_model(folder, tmp_path):
    other = tiny.save(tmp_path / "other", "mistral", hidden_size=64, vocab_size=300)
    text = paceline("doctor", folder, "--target", other).stdout
    assert all(cause in text for cause in ("hidden_size", "vocab_size", "rotary"))


def test_a_prompt_past_the_context_is_refused_before_any_weight_is_read(folder):
    (folder / "target/model.safetensors").unlink()
    assert_refused(paceline("generate", folder, "x" * 1024), "takes from 1 to 1023")


def test_gemma_3_is_refused_a_draft_before_training(tmp_path):
    model = tiny.save(tmp_path / "model", "gemma3_text", **tiny.GEMMA3)
    assert_refused(paceline("draft", model, "--out", tmp_path / "out"), "--method ngram")


def test_bench_has_a_row_for_each_batch_size_and_category(folder, tmp_path):
    edit(folder / "paceline.json", lambda m: m.update(model=str(tiny.save(tmp_path / "model"))))
    sorted_rows, plain = tmp_path / "rows.csv", tiny.write_questions(tmp_path / "sums.jsonl", 5)
    sorted_rows.write_text("prompt,category\na,[red]x\nb,[Red]X\nc,[red]x\nd,y\n")
    asked = ["bench", folder, "--data", sorted_rows, "--data", plain, "--limit", 2, "--runs", 2]
    asked += ["--max-new-tokens", 5, "--batch-size", 1, "--batch-size"]
    loads = json.loads(paceline(*asked, 4, "--json").stdout)["loads"]
    expected = [(None, 1, 5), (None, 4, 4), ("[red]x", 1, 2), ("y", 1, 1), (str(plain), 1, 2)]
    assert [(x["category"], x["batch_size"], x["prompts"]) for x in loads] == expected
    for load in loads:
        slow, fast = sorted(load["by_run"])
        assert load["spread"] == pytest.approx((fast - slow) / load["tokens_per_second"])
        assert len(load["acceptance_by_position"]) == 2
    assert "[red]x (2)" in paceline(*asked, 2).stdout
    assert_refused(paceline(*asked, 6), "5 prompts do not fill a batch of 6")
    assert_refused(paceline(*asked, 1, "--url", "127.0.0.1:1"), "either DIR or --url")
