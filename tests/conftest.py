import json
import subprocess
import sys

import pytest

import tiny

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def command():
    """Runs `paceline` as a user does, and returns the JSON lines that it printed."""

    def run(*arguments):
        words = [sys.executable, "-m", "paceline.cli", *map(str, arguments), "--json"]
        output = subprocess.run(words, stdout=subprocess.PIPE, check=True).stdout
        return [json.loads(line) for line in output.splitlines()]

    return run


@pytest.fixture(scope="session", params=["smollm2", "qwen3", "mistral"])
def optimized(request, tmp_path_factory, command):
    """What `paceline optimize` wrote. The Mistral model has two layers, and writes its prompts."""
    folder = tmp_path_factory.mktemp(request.param)
    data = ["--data", tiny.write_questions(folder / "prompts.jsonl", 300)]
    if request.param == "smollm2":
        arguments = [SMOLLM, *data, "--budget", "200s"]
    elif request.param == "qwen3":
        # vLLM's Qwen3 has no windows for single layers.
        model = tiny.save(folder / "model", "qwen3", use_sliding_window=False)
        arguments = [model, *data, "--budget", "90s"]
    else:
        arguments = [tiny.save(folder / "model", "mistral", num_hidden_layers=2), "--budget", "90s"]
    [report] = command("optimize", *arguments, "--out", folder / "out")
    assert report == json.loads((folder / "out" / "report.json").read_text())
    return folder / "out"
