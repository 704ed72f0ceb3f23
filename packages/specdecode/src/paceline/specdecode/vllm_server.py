"""Driving a vLLM server, from an environment that need not hold vLLM."""

import json
import os
import textwrap
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from queue import SimpleQueue
from threading import Event
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families

from paceline.seqpack import InputError, Prompt
from paceline.specdecode.completion import Acceptance, Completion, Decoding
from paceline.specdecode.engine import Weights
from paceline.specdecode.extraction import REQUEST, Extraction
from paceline.specdecode.transports import Transport
from paceline.specdecode.vllm_common import VllmBase, acceptance_in

_TIMEOUT = httpx.Timeout(1800, connect=10)


class VllmServer(VllmBase):
    """`url` is `http://HOST:PORT` or `unix:PATH`. An API key is read from `VLLM_API_KEY`.

    A refit needs a `transport`, and a server that was started for its back end.
    """

    def __init__(
        self, url: str, transport: Transport | None = None, extraction: Extraction | None = None
    ) -> None:
        super().__init__(extraction)
        self.url, self.transport, self._joined = url, transport, False
        socket = url.removeprefix("unix:") if url.startswith("unix:") else None
        base = "http://localhost" if socket else url.rstrip("/").removesuffix("/v1")
        key = os.environ.get("VLLM_API_KEY")
        # vLLM drops a connection after an error or a pause, which would race with its reuse.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        with self._explaining():
            self._http = httpx.Client(
                base_url=base if "://" in base else f"http://{base}",
                headers={"Authorization": f"Bearer {key}"} if key else None,
                transport=httpx.HTTPTransport(uds=socket, limits=limits),
                timeout=_TIMEOUT,
            )
            model = self._checked(self._http.get("/v1/models")).json()["data"][0]
            self.model, self.context_length = model["id"], model["max_model_len"]

    def encode(self, prompt: Prompt) -> list[int]:
        """By the server's own chat template."""
        body = {"messages": prompt.messages, "chat_template_kwargs": prompt.template_arguments}
        return list(self.request("tokenize", body | {"tools": prompt.tools})["tokens"])

    def request(self, path: str, body: Any = None, method: str = "POST") -> Any:
        with self._explaining():
            return self._checked(self._http.request(method, path, json=body)).json()

    def acceptance(self) -> Acceptance:
        """Of all the server's requests, other clients' too."""
        with self._explaining():
            text = self._checked(self._http.get("/metrics")).text
        return acceptance_in(text_string_to_metric_families(text))

    def sleep(self) -> None:
        """Free the GPU, keeping the weights on the host. It needs `enable_sleep_mode`."""
        self.request("sleep?level=1")

    def wake(self) -> None:
        self.request("wake_up")

    def close(self) -> None:
        self._http.close()

    def _answer(
        self, completions: Iterator[Completion], decoding: Decoding, salt: str
    ) -> Iterator[Completion]:
        events: SimpleQueue[tuple[Completion, Any]] = SimpleQueue()
        closed, running = Event(), 0

        def ask(completion: Completion) -> None:
            body = {"model": self.model, "prompt": completion.prompt_ids, "cache_salt": salt}
            try:
                for choice in self._choices(body | self._sampling(completion, decoding)):
                    if closed.is_set():  # Hanging up ends the request.
                        return
                    events.put((completion, choice))
            except Exception as error:
                events.put((completion, error))

        with ThreadPoolExecutor(decoding.batch_size) as pool:
            try:
                while running := running + sum(
                    bool(pool.submit(ask, waiting))
                    for waiting in islice(completions, decoding.batch_size - running)
                ):
                    completion, choice = events.get()
                    if isinstance(choice, Exception):
                        raise choice
                    completion.token_ids += choice.get("token_ids") or ()
                    completion.logprobs += (choice.get("logprobs") or {}).get("token_logprobs", ())
                    completion.states = choice.get("states", {})
                    completion.done = bool(choice.get("finish_reason"))
                    running -= completion.done
                    yield completion
            finally:
                closed.set()

    def _choices(self, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
        body |= {"return_token_ids": True, "stream": True, **(REQUEST if self.extraction else {})}
        with self._explaining(), self._http.stream("POST", "/v1/completions", json=body) as reply:
            ending = None
            for line in self._checked(reply).iter_lines():
                if not line.startswith("data: {"):
                    continue
                if "error" in (event := json.loads(line.removeprefix("data:"))):
                    raise InputError(f"The server at {self.url} failed: {event['error']}")
                for choice in event["choices"]:
                    if (ending := choice.get("finish_reason")) not in (None, "stop", "length"):
                        raise InputError(f"The server at {self.url} ended an answer: {ending}.")
                    if ending and self.extraction:
                        choice["states"] = self.extraction.take(event["kv_transfer_params"])
                    yield choice
            if not ending:
                raise InputError(f"The server at {self.url} hung up before an answer was whole.")

    def _pause(self) -> None:
        """It stays paused after a failure, so that no client gets answers from mixed weights."""
        if self.transport is None:
            raise InputError("To refit a server, give VllmServer a transport.")
        if self.request("is_paused", method="GET")["is_paused"] and not self._mixed:
            self._mixed.add("target")  # Another client's refit may have failed.
        if not self._joined:
            self.transport.join(self.request)
            self._joined = True
        self.request("pause?mode=wait&clear_cache=true")

    def _resume(self) -> None:
        self.request("resume")

    def _call(self, method: str) -> None:
        self.request(method)

    def _send(self, weights: Weights) -> None:
        assert self.transport
        self._joined = False  # A failure can leave the two sides out of step.
        self.transport.send(self.request, weights)
        self._joined = True

    def _checked(self, reply: httpx.Response) -> httpx.Response:
        if reply.is_success:
            return reply
        remedies = {401: "Set VLLM_API_KEY.", 404: "Check the URL. A refit needs --allow-refit."}
        cause = textwrap.shorten(reply.read().decode(errors="replace"), 300)
        raise InputError(
            f"The server at {self.url} answered {reply.url.path} with {reply.status_code}: "
            f"{cause} {remedies.get(reply.status_code, '')}".rstrip()
        )

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (httpx.TransportError, httpx.InvalidURL) as error:
            raise InputError(f"Cannot reach a server at {self.url}: {error}") from error
        except (json.JSONDecodeError, LookupError, TypeError) as error:
            raise InputError(f"The server at {self.url} does not answer as vLLM does.") from error
