"""Each method and target family in real vLLM."""

import pytest
import torch

from paceline.specdecode import Acceptance, Decoding
from serving import assert_vllm_agrees, half_taught, needs_vllm

pytestmark = [pytest.mark.slow, needs_vllm]
CPU, NEW_TOKENS, GUESSES = torch.device("cpu"), 32, 3


@pytest.mark.parametrize(
    ("method", "family"),
    [("dflash", "gemma4_text"), ("dspark", "mistral"), ("eagle3", "qwen3_moe")],
)
def test_vllm_accepts_the_same_guesses(tmp_path, method, family):
    result, prompts = half_taught(tmp_path, method, family, NEW_TOKENS)
    engine = result.load_engine(CPU, draft=True, compiled=False)
    drafted = engine.generate(prompts, Decoding(NEW_TOKENS, 0, GUESSES, adaptive=False))
    first, *_, last = (counts := Acceptance.of(drafted, GUESSES)).accepted_by_position
    assert 0 < last < first < counts.passes
    assert_vllm_agrees(result, drafted, GUESSES, NEW_TOKENS, tmp_path)
