"""The whole job, checked against transformers and vLLM."""

import json
import shlex

import pytest
import torch
from transformers import AutoModelForCausalLM

import tiny
from paceline.pipelines.output import Optimized
from paceline.seqpack import Prompt
from paceline.specdecode import Acceptance, Decoding
from serving import assert_vllm_agrees, needs_vllm

pytestmark = pytest.mark.slow

UNSEEN = [*tiny.questions(4, seed=1), "Why is the sky blue?", "Write a haiku about rain."]
NEW_TOKENS, GUESSES = 40, 3


@pytest.fixture(scope="session")
def answers(optimized):
    result = Optimized.open(optimized)
    tokenizer = result.source.tokenizer
    prompts = [Prompt.from_text(text).encode(tokenizer) for text in UNSEEN]
    engine = result.load_engine(torch.device("cpu"), draft=True, compiled=True)
    drafted = engine.generate(prompts, Decoding(NEW_TOKENS, 0, GUESSES, adaptive=False))
    return drafted, engine.generate(prompts, Decoding(NEW_TOKENS))


def test_the_report_holds_a_close_target_a_draft_that_learned_and_a_fast_length(optimized):
    report = json.loads((optimized / "report.json").read_text())
    names = {"target", "draft", "paceline.json", "report.json", "report.html", "quantization.json"}
    assert {path.name for path in optimized.iterdir()} == names
    assert 0 < report["kl"] < 0.02
    assert report["training"]["losses"][-1] < report["training"]["losses"][0]
    speeds = {s["speculative_tokens"]: s["tokens_per_second"] for s in report["speculation"]}
    assert speeds[Optimized.open(optimized).speculative_tokens] >= 0.97 * max(speeds.values())
    assert shlex.split(report["serve_command"])[:3] == ["vllm", "serve", str(optimized / "target")]


def test_greedy_output_is_the_same_with_the_draft(answers):
    drafted, plain = answers
    assert [c.token_ids for c in drafted] == [c.token_ids for c in plain]
    assert sum(Acceptance.of(drafted, GUESSES).accepted_by_position) >= 10


def test_transformers_loads_the_target_and_chooses_the_same_tokens(optimized, answers):
    model = AutoModelForCausalLM.from_pretrained(optimized / "target", dtype=torch.float32)
    for answer in answers[0]:
        tokens = torch.tensor([answer.prompt_ids + answer.token_ids[:-1]])
        choices = model(tokens).logits[0, len(answer.prompt_ids) - 1 :].argmax(-1)
        assert choices.tolist() == answer.token_ids


@needs_vllm
def test_vllm_loads_both_and_accepts_the_same_guesses(optimized, answers, tmp_path):
    assert_vllm_agrees(Optimized.open(optimized), answers[0], GUESSES, NEW_TOKENS, tmp_path)


def test_bench_reports_every_stage(optimized, command, tmp_path):
    data = tiny.write_questions(tmp_path / "test.jsonl", 5, seed=2)
    options = ["--limit", 3, "--max-new-tokens", 8, "--batch-size", 2, "--runs", 1]
    [result] = command("bench", optimized, "--data", data, *options)
    stages = result["stages"]
    assert [s["name"] for s in stages] == ["original", "engine", "quantized", "draft"]
    assert {result["prompts"], *(s["prompts"] for s in result["speculation"])} == {
        2
    }  # whole batches
    assert result["speedup"] == result["tokens_per_second"] / stages[0]["tokens_per_second"]
    assert 1 <= result["acceptance_length"] <= 1 + result["speculative_tokens"]
