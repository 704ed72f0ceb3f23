"""Each method and target family in real vLLM."""

import pytest
import torch

import tiny
from paceline.draft import save_draft
from paceline.pipelines.answering import Answering, answer
from paceline.pipelines.design import Design
from paceline.pipelines.drafting import train_draft
from paceline.pipelines.output import Optimized
from paceline.pipelines.progress import silent
from paceline.pipelines.recipe import DraftSettings
from paceline.pipelines.student import Student
from paceline.specdecode import Acceptance, Decoding
from serving import assert_vllm_agrees, needs_vllm

pytestmark = [pytest.mark.slow, needs_vllm]
CPU, NEW_TOKENS, GUESSES = torch.device("cpu"), 32, 3


@pytest.mark.parametrize(
    ("method", "family"),
    [("dflash", "gemma4_text"), ("dspark", "mistral"), ("eagle3", "qwen3_moe")],
)
def test_vllm_accepts_the_same_guesses(tmp_path, method, family):
    """The draft half learns the answers, so that many of its guesses are close calls."""
    result, prompts = Optimized(tmp_path, "", method=method), tiny.token_prompts(30, 5, 17, 9)
    tiny.save(result.target, family)
    settings = DraftSettings(method=method, layers=2, guesses=4, draft_vocab_size=200)
    design, engine = (
        Design.of(settings, result.source.config),
        result.load_engine(CPU, draft=False, compiled=False),
    )
    job = Answering(design.taps, rounds=1, max_new_tokens=NEW_TOKENS)
    answers = answer(engine, prompts, job, silent)
    answers = type(answers)([*answers.train, *answers.held_out] * 2, [])
    student = Student(result.source.load(), design, answers, prompts, CPU)
    train_draft(student, 60, silent)
    save_draft(student.draft, result.draft, result.target, result.source.load())

    engine = result.load_engine(CPU, draft=True, compiled=False)
    drafted = engine.generate(prompts, Decoding(NEW_TOKENS, speculative_tokens=GUESSES))
    first, *_, last = (counts := Acceptance.of(drafted, GUESSES)).accepted_by_position
    assert 0 < last < first < counts.passes
    assert_vllm_agrees(result, drafted, GUESSES, NEW_TOKENS, tmp_path)
