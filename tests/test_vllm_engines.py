"""Both ways to run real vLLM, and `paceline serve`, against the embedded engine."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import tiny
from paceline.pipelines.drafting import write_draft
from paceline.pipelines.job import Job
from paceline.pipelines.output import Optimized
from paceline.pipelines.progress import silent
from paceline.specdecode import (
    Acceptance,
    Decoding,
    Deployment,
    Extraction,
    IpcTransport,
    NcclTransport,
    launched,
    nccl,
)
from serving import CPU, FileTransport, cpu_environment, half_taught, needs_vllm
from speculating import tokens_of

pytestmark = [pytest.mark.slow, needs_vllm]
DECODING = Decoding(12, 0, 3, batch_size=2, logprobs=True, adaptive=False)


@pytest.fixture(autouse=True)
def _on_the_cpu(request, tmp_path, monkeypatch):
    if request.node.get_closest_marker("gpu"):
        return
    for name, value in cpu_environment(tmp_path / "plugin").items():
        monkeypatch.setenv(name, value)


def check_engine(engine, result, prompts):
    """Generation, counts, and refits that succeed and fail."""
    reference = result.load_engine(CPU, draft=True, compiled=False)
    expected, answers = (e.generate(prompts, DECODING) for e in (reference, engine))
    assert tokens_of(answers) == tokens_of(expected)
    for ours, theirs in zip(expected, answers, strict=True):
        assert theirs.logprobs == pytest.approx(ours.logprobs, abs=1e-3)
    assert engine.acceptance() == Acceptance.of(expected, 3)

    sampling = replace(DECODING, max_new_tokens=4, temperature=2.0, top_k=1)
    assert tokens_of(engine.generate(prompts[:1], sampling)) == [expected[0].token_ids[:4]]

    new = tiny.model("mistral", initializer_range=0.1)
    weights = list(new.named_parameters())

    def broken():
        yield from weights[:5]
        raise ConnectionError

    with pytest.raises(ConnectionError):
        engine.refit(broken())
    with pytest.raises(RuntimeError, match="refit of the target failed"):
        engine.generate(prompts, DECODING)
    for each in (engine, reference):
        each.refit(weights)
    changed = tokens_of(reference.generate(prompts[:2], DECODING))
    assert tokens_of(engine.generate(prompts[:2], DECODING)) == changed != tokens_of(expected[:2])


def test_vllm_in_this_process_generates_and_takes_new_weights(tmp_path):
    code = f"""
import runpy, pathlib
from paceline.specdecode import VllmEngine
from serving import half_taught
result, prompts = half_taught(pathlib.Path({str(tmp_path)!r}))
with VllmEngine(result.guessing(3).deployment) as engine:
    runpy.run_path({__file__!r})["check_engine"](engine, result, prompts)
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=600)


def test_a_server_generates_and_takes_new_weights(tmp_path):
    result, prompts = half_taught(tmp_path)
    with launched(result.guessing(3).deployment, ("files", FileTransport(tmp_path))) as server:
        check_engine(server, result, prompts)


def test_a_servers_hidden_states_are_the_embedded_engines(tmp_path):
    result, prompts = half_taught(tmp_path)
    decoding = Decoding(5, batch_size=2, keep_states=(3, 1))
    expected = result.load_engine(CPU, draft=False, compiled=False).generate(prompts, decoding)
    with launched(
        Extraction(Deployment(str(result.target)), (3, 1), tmp_path / "states")
    ) as server:
        answers = server.generate(prompts, decoding)
    for ours, theirs in zip(expected, answers, strict=True):
        torch.testing.assert_close(theirs.states, ours.states, atol=1e-3, rtol=1e-3)
    assert not any((tmp_path / "states").iterdir())


def test_a_draft_learns_from_vllms_answers(tmp_path):
    model = tiny.save(tmp_path / "model", "mistral", max_position_embeddings=144)
    job = Job.open(model, tmp_path / "out", False, None, {}, 900, None, "vllm", joins=True)
    prompts, time = job.plan(tiny.write_questions(tmp_path / "prompts.jsonl", 5), None, True)
    result = Optimized(job.out, str(model), elsewhere=str(model))
    _, training = write_draft(result, job.design, prompts, time, job.runner, silent)
    assert (training.answers, training.stored_bytes) == (3 * 4, 0)  # in four rounds
    assert training.losses[-1] < training.losses[0]


def test_optimize_tunes_on_vllm_at_the_users_concurrency(tmp_path, command):
    model = tiny.save(tmp_path / "model", "gemma3_text", **tiny.GEMMA3, max_position_embeddings=160)
    data = tiny.write_questions(tmp_path / "prompts.jsonl", 20)
    options = ["--data", data, "--engine", "vllm", "--concurrency", 2, "--budget", "10m"]
    [report] = command("optimize", model, "--out", tmp_path / "out", *options)
    assert (report["engine"], report["batch_size"], report["training"]) == ("vllm", 2, None)
    tried = {(s["batch_size"], s["speculative_tokens"]): s for s in report["speculation"]}
    assert set(tried) == {(size, n) for size in (1, 2) for n in (0, 1, 3, 5)}
    assert tried[2, 0]["acceptance_length"] == 1 < tried[2, 5]["acceptance_length"]
    manifest = json.loads((tmp_path / "out" / "paceline.json").read_text())
    assert (manifest["method"], len(manifest["lengths_by_batch"])) == ("ngram", 2)


def test_nccl_is_found_and_its_errors_are_raised():
    with pytest.raises(RuntimeError, match="invalid argument"):
        nccl.call("GetVersion", None)


@pytest.mark.gpu
@pytest.mark.parametrize(("backend", "transport"), [("ipc", IpcTransport), ("nccl", NcclTransport)])
def test_on_cuda_a_server_takes_new_weights(tmp_path, monkeypatch, backend, transport):
    if backend == "nccl":
        if torch.cuda.device_count() < 2:
            pytest.skip("NCCL needs a GPU for each side")
        torch.zeros(1, device="cuda")  # This side keeps the first.
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
        monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    result, prompts = half_taught(tmp_path)
    options = {"gpu_memory_utilization": 0.2, "enforce_eager": True}
    old = list(result.source.load().named_parameters())
    with launched(
        replace(result.guessing(3).deployment, options=options), (backend, transport())
    ) as server:
        answers = []
        for weights in (old, tiny.model("mistral", initializer_range=0.1).named_parameters(), old):
            server.refit(weights)
            answers.append(tokens_of(server.generate(prompts, Decoding(12))))
        assert answers[0] == answers[2] != answers[1]
        assert sum(server.acceptance().accepted_by_position) > 0
