"""Checking a result against real vLLM."""

import json
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from paceline.specdecode import Acceptance

needs_vllm = pytest.mark.skipif(sys.platform != "linux", reason="vLLM exists on Linux only")


def assert_vllm_agrees(result, answers, guesses, new_tokens, scratch):
    """Serve `result` as its own command says. `answers` are the embedded engine's."""
    words = shlex.split(replace(result, speculative_tokens=guesses).serve_command)
    request = {
        "model": words[2],
        "speculative_config": json.loads(words[4]),
        "prompts": [answer.prompt_ids for answer in answers],
        "max_tokens": new_tokens,
    }
    files = [scratch / "request.json", scratch / "result.json"]
    files[0].write_text(json.dumps(request))
    script = Path(__file__).parent.parent / "vllm_cpu" / "decode.py"
    subprocess.run([sys.executable, script, *files], check=True, timeout=900)

    theirs, ours = json.loads(files[1].read_text()), Acceptance.of(answers, guesses)
    print(ours, theirs["passes"], theirs["accepted_by_position"])
    assert theirs["token_ids"] == [answer.token_ids for answer in answers]
    assert theirs["passes"] == pytest.approx(ours.passes, rel=0.05)
    assert theirs["accepted_by_position"] == pytest.approx(ours.accepted_by_position, rel=0.05)
