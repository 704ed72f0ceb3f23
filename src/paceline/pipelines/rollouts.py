"""The engine of an online run: starting it, sampling from it, and giving it new weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from paceline.draft import Draft, draft_weights
from paceline.pipelines.output import Optimized
from paceline.pipelines.policy import Policy
from paceline.pipelines.recipe import OnlineRecipe, Rollout
from paceline.pipelines.runner import Runner
from paceline.pipelines.tasks import Task
from paceline.seqpack import InputError
from paceline.specdecode import (
    Completion,
    Decoding,
    Engine,
    IpcTransport,
    NcclTransport,
    Transport,
    VllmServer,
    launched,
)

_BATCH_SIZES = {"embedded": 64, "vllm": 256}
_GPU_SHARES = {"shared": 0.3, "own": 0.9}


def runner_for(settings: Rollout) -> Runner:
    runner = Runner.of("vllm" if settings.gpus and settings.engine == "auto" else settings.engine)
    if settings.gpus and not runner.vllm:
        raise InputError("rollout.gpus is for vLLM. Leave it out, or set rollout.engine=vllm.")
    if runner.vllm:
        transfer(settings)  # It refuses a machine without those GPUs.
    return runner


def transfer(settings: Rollout) -> tuple[str, Transport]:
    """vLLM's back end for weights, and what speaks to it."""
    if (highest := max(settings.gpus or [0])) >= (count := torch.cuda.device_count()):
        raise InputError(f"vLLM's rollouts need GPU {highest}, but only {count} are visible.")
    return ("nccl", NcclTransport()) if settings.gpus else ("ipc", IpcTransport())


@dataclass
class Rollouts:
    engine: Engine
    policy: Policy
    draft: Draft | None
    decoding: Decoding
    sleeper: VllmServer | None  # the engine, if it shares the trainer's GPU
    asleep: bool = False

    @classmethod
    @contextmanager
    def opened(
        cls,
        runner: Runner,
        outline: Optimized,
        policy: Policy,
        draft: Draft | None,
        recipe: OnlineRecipe,
        longest_prompt: int,
    ) -> Iterator["Rollouts"]:
        settings, guesses = recipe.rollout, recipe.draft.speculative_tokens if recipe.draft else 0
        outline = outline.guessing(guesses if draft else 0)
        decoding = Decoding(
            settings.max_new_tokens,
            settings.temperature,
            outline.speculative_tokens,
            settings.batch_size or _BATCH_SIZES[runner.name],
            logprobs=True,
            tempered_logprobs=True,
            adaptive=bool(recipe.draft and recipe.draft.adaptive),
        )
        shares = runner.vllm and not settings.gpus
        if runner.vllm:
            options = {
                "logprobs_mode": "processed_logprobs",
                "max_model_len": longest_prompt + settings.max_new_tokens,
                "enable_sleep_mode": shares,
                "tensor_parallel_size": len(settings.gpus or [0]),
                "gpu_memory_utilization": settings.gpu_share
                or _GPU_SHARES["shared" if shares else "own"],
            }
            torch.cuda.empty_cache()
            deployment = replace(outline.deployment, options=options)
            opening = launched(deployment, transfer(settings), settings.gpus or ())
        else:
            opening = runner.open(outline)  # type: ignore[assignment]
        with opening as engine:
            rollouts = cls(engine, policy, draft, decoding, engine if shares else None)
            rollouts.refit()
            yield rollouts

    @cached_property
    def ends(self) -> set[int]:
        """The tokens that end an answer."""
        given = self.policy.model.generation_config.eos_token_id
        listed = [given] if isinstance(given, int) else given or []
        return {*listed, self.policy.trainee.source.tokenizer.eos_token_id}

    def sample(self, tasks: Sequence[Task], seed: int) -> list[Completion]:
        return self.engine.generate([x.tokens for x in tasks], replace(self.decoding, seed=seed))

    def greedy(self, tasks: Sequence[Task]) -> list[list[int]]:
        decoding = replace(self.decoding, temperature=0, logprobs=False)
        return [x.token_ids for x in self.engine.generate([x.tokens for x in tasks], decoding)]

    def rest(self) -> None:
        """Until the next refit."""
        if self.sleeper:
            self.sleeper.sleep()
            self.asleep = True

    def refit(self) -> None:
        if self.sleeper and self.asleep:
            torch.cuda.empty_cache()
            self.sleeper.wake()
            self.asleep = False
        self.engine.refit(self.policy.weights())
        if self.draft:
            self.engine.refit_draft(draft_weights(self.draft))
