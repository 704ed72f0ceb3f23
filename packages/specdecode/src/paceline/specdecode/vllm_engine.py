"""vLLM in this process."""

import os
from collections.abc import Iterator
from itertools import islice
from typing import Any

from prometheus_client import REGISTRY

from paceline.specdecode.completion import Acceptance, Completion, Decoding
from paceline.specdecode.deployment import PRIVATE_ENVIRONMENT, Deployment
from paceline.specdecode.engine import Weights
from paceline.specdecode.extraction import REQUEST, Extraction
from paceline.specdecode.vllm_common import VllmBase, acceptance_in


class VllmEngine(VllmBase):
    """A refit hands tensors over by reference. vLLM keeps global state: make one in a process."""

    def __init__(self, deployment: Deployment | Extraction) -> None:
        super().__init__(deployment if isinstance(deployment, Extraction) else None)
        served = deployment.served if isinstance(deployment, Extraction) else deployment
        served.check()
        os.environ.update(
            PRIVATE_ENVIRONMENT | dict(os.environ), VLLM_ENABLE_V1_MULTIPROCESSING="0"
        )
        from vllm import LLM

        own = {"disable_log_stats": False, "weight_transfer_config": {"backend": "inproc"}}
        arguments: dict[str, Any] = own | served.arguments
        arguments.pop("default_chat_template_kwargs", None)  # Only a server renders chats.
        self.llm: Any = LLM(served.target, **arguments)
        self.llm.init_weight_transfer_engine({"init_info": {}})
        config = self.llm.llm_engine.model_config
        self.context_length, self.vocab_size = config.max_model_len, config.get_vocab_size()

    def acceptance(self) -> Acceptance:
        return acceptance_in(REGISTRY.collect())

    def close(self) -> None:
        self.llm.llm_engine.engine_core.shutdown()

    def _answer(
        self, completions: Iterator[Completion], decoding: Decoding, salt: str
    ) -> Iterator[Completion]:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        core, running = self.llm.llm_engine, dict[str, Completion]()
        if core.has_unfinished_requests():
            raise RuntimeError("An earlier stream is still open. Finish or close it first.")
        fixed: dict[str, Any] = {"output_kind": RequestOutputKind.DELTA, "detokenize": False}
        written: list[tuple[Completion, Any]] = []  # vLLM writes their states in its next step.
        try:
            while True:
                for waiting in islice(completions, decoding.batch_size - len(running)):
                    sampling, extra = (
                        self._sampling(waiting, decoding),
                        REQUEST if self.extraction else None,
                    )
                    prompt = {"prompt_token_ids": waiting.prompt_ids, "cache_salt": salt}
                    running[name := f"{salt}-{waiting.index}"] = waiting
                    core.add_request(
                        name, prompt, SamplingParams(**sampling, **fixed, extra_args=extra)
                    )
                if not (running or written):
                    return
                outputs = core.step()
                while written and self.extraction:
                    completion, reply = written.pop()
                    completion.states, completion.done = self.extraction.take(reply), True
                    yield completion
                for output in outputs:
                    completion, [new] = running[output.request_id], output.outputs
                    completion.token_ids += new.token_ids
                    found = zip(new.token_ids, new.logprobs or (), strict=False)
                    completion.logprobs += [scores[token].logprob for token, scores in found]
                    if output.finished:
                        del running[output.request_id]
                        completion.done = not self.extraction
                        written += (
                            [] if completion.done else [(completion, output.kv_transfer_params)]
                        )
                    yield completion
        finally:
            core.abort_request(list(running))

    def _pause(self) -> None:
        if self.llm.llm_engine.has_unfinished_requests() or not self.llm.reset_prefix_cache():
            raise RuntimeError("A stream is still open. Finish or close it before a refit.")

    def _resume(self) -> None:
        pass

    def _call(self, method: str) -> None:
        getattr(self.llm, method)()

    def _send(self, weights: Weights) -> None:
        self.llm.update_weights({"update_info": {"weights": weights}})
