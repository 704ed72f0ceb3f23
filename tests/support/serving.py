"""Checking a result against real vLLM."""

import json
import os
import runpy
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import tiny
from paceline.draft import save_draft
from paceline.pipelines.answering import Answering, answer
from paceline.pipelines.design import Design
from paceline.pipelines.drafting import train_draft
from paceline.pipelines.output import Optimized
from paceline.pipelines.progress import silent
from paceline.pipelines.recipe import DraftSettings
from paceline.pipelines.student import Student
from paceline.specdecode import Acceptance
from paceline.specdecode.transports import buckets

needs_vllm = pytest.mark.skipif(sys.platform != "linux", reason="vLLM exists on Linux only")
CPU = torch.device("cpu")
VLLM_CPU = Path(__file__).parent.parent / "vllm_cpu"


def cpu_environment(folder):
    """Variables under which every process of vLLM runs on a CPU, with the tests' plugin."""
    info = folder / "cpu_stand_ins-0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: cpu-stand-ins\nVersion: 0\n")
    (info / "entry_points.txt").write_text("[vllm.general_plugins]\ncpu = plugin:register\n")
    paths = os.pathsep.join(map(str, [folder, VLLM_CPU, Path(__file__).parent]))
    return runpy.run_path(VLLM_CPU / "settings.py")["ENVIRONMENT"] | {"PYTHONPATH": paths}


class FileTransport:
    """The sender for the plugin's `files` back end."""

    def __init__(self, folder):
        self.file = folder / "bucket.safetensors"

    def join(self, request):
        request("init_weight_transfer_engine", {"init_info": {}})

    def send(self, request, weights):
        for bucket in buckets(weights, "cpu"):
            save_file(bucket, self.file)
            request("update_weights", {"update_info": {"path": str(self.file)}})


def half_taught(folder, method="eagle3", family="mistral", new_tokens=32):
    """A result whose draft half knows its prompts' answers, so many guesses are close calls."""
    result, prompts = Optimized(folder, "", method=method), tiny.token_prompts(30, 5, 17, 9)
    tiny.save(result.target, family)
    settings = DraftSettings(method=method, layers=2, guesses=4, draft_vocab_size=200)
    design = Design.of(settings, result.source.config)
    engine = result.load_engine(CPU, draft=False, compiled=False)
    answers = answer(
        engine, prompts, Answering(design.taps, rounds=1, max_new_tokens=new_tokens), silent
    )
    answers = type(answers)([*answers.train, *answers.held_out] * 2, [])
    student = Student(result.source.load(), design, answers, prompts, CPU)
    train_draft(student, 60, silent)
    save_draft(student.draft, result.draft, result.target, result.source.load())
    return result, prompts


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
    subprocess.run([sys.executable, VLLM_CPU / "decode.py", *files], check=True, timeout=900)

    theirs, ours = json.loads(files[1].read_text()), Acceptance.of(answers, guesses)
    print(ours, theirs["passes"], theirs["accepted_by_position"])
    assert theirs["token_ids"] == [answer.token_ids for answer in answers]
    assert theirs["passes"] == pytest.approx(ours.passes, rel=0.05)
    # One close call that falls the other way moves a count by 1 or 2, however small it is.
    assert theirs["accepted_by_position"] == pytest.approx(ours.accepted_by_position, 0.05, 2)
