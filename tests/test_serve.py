"""`paceline serve` on what `optimize` wrote, with real vLLM."""

import json
import os
import shutil
import socket
import sys
import time
from contextlib import suppress

import psutil
import pytest

import tiny
from invoking import paceline
from paceline.draft import draft_weights, load_draft
from paceline.pipelines.output import Optimized
from paceline.seqpack import InputError, Prompt
from paceline.specdecode import Decoding, VllmServer
from serving import CPU, FileTransport, cpu_environment, needs_vllm

pytestmark = [
    pytest.mark.slow,
    needs_vllm,
    pytest.mark.parametrize("optimized", ["qwen3"], indirect=True, scope="session"),
]
LOOPBACK = {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
QUESTIONS, NEW_TOKENS = tiny.questions(3, seed=1), 24


@pytest.fixture
def served(optimized, tmp_path):
    """The result, and its server. It speculates whether or not that paid on this machine."""
    result = Optimized.open(shutil.copytree(optimized, tmp_path / "out")).guessing(3)
    result.write_manifest()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = [sys.executable, "-m", "paceline.cli", "serve", result.folder, "--port", str(port)]
    environment = os.environ | cpu_environment(tmp_path / "plugin")
    with psutil.Popen([*words, "--allow-refit", "files"], env=environment) as process:
        try:
            server, deadline = None, time.monotonic() + 600
            while not server:
                assert process.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.5)
                with suppress(InputError):
                    server = VllmServer(f"http://127.0.0.1:{port}", FileTransport(tmp_path))
            sockets = [c for p in [process, *process.children(True)] for c in p.net_connections()]
            assert {c.laddr.ip for c in sockets if c.status == "LISTEN"} <= LOOPBACK
            yield result, server
        finally:
            with suppress(psutil.NoSuchProcess):
                process.terminate()


def test_a_chat_streams_and_a_live_refit_raises_acceptance_and_changes_no_answer(served, tmp_path):
    from openai import OpenAI

    result, server = served
    client = OpenAI(base_url=f"{server.url}/v1", api_key="unused")
    prompts = [result.source.encode(Prompt.from_text(text)) for text in QUESTIONS]
    expected = result.load_engine(CPU, draft=False, compiled=False).generate(
        prompts, Decoding(NEW_TOKENS)
    )

    def acceptance_of_chats():
        before = server.acceptance()
        for text, answer in zip(QUESTIONS, expected, strict=True):
            stream = client.chat.completions.create(
                model=server.model,
                messages=[{"role": "user", "content": text}],
                temperature=0,
                max_tokens=NEW_TOKENS,
                stream=True,
                extra_body={"return_token_ids": True},
            )
            pieces = [getattr(chunk.choices[0], "token_ids", None) or [] for chunk in stream]
            assert sum(map(bool, pieces)) > 1
            assert [token for piece in pieces for token in piece] == answer.token_ids
        return server.acceptance() - before

    first = acceptance_of_chats()
    assert sum(first.accepted_by_position) > 0
    weights = list(draft_weights(load_draft(result.draft)))
    server.refit_draft((name, x.flip(0) if x.ndim == 2 else x) for name, x in weights)
    spoiled = acceptance_of_chats()
    server.refit_draft(weights)
    assert spoiled.length < first.length
    assert acceptance_of_chats() == first

    data = tiny.write_questions(tmp_path / "test.jsonl", 3, seed=1)
    options = ["--max-new-tokens", NEW_TOKENS, "--runs", 1, "--json"]
    measured = json.loads(paceline("bench", "--url", server.url, "--data", data, *options).stdout)
    assert (measured["acceptance_length"], measured["speedup"]) == (first.length, None)
