import json
import subprocess
import sys

import pytest

import tiny
from paceline.draft import save_draft
from paceline.pipelines.output import Optimized
from paceline.quant import quantize, save_quantized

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


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An untrained result, which the commands run uncompiled."""
    monkeypatch.setenv("CXX", "no-such-compiler")
    target, result = tiny.model(), Optimized(tmp_path / "result", "unused", speculative_tokens=2)
    save_draft(tiny.draft(target), result.draft, result.target, target)
    quantize(target)
    save_quantized(target, result.target)
    tiny.tokenizer().save_pretrained(result.target)
    result.write_manifest()
    return result.folder
