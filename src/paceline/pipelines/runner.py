"""Which engine a command generates with, and starting it on a result."""

import gc
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import torch

from paceline.pipelines.machine import default_device, free_bytes, has_compiler
from paceline.pipelines.output import Optimized
from paceline.seqpack import InputError
from paceline.specdecode import Deployment, Engine, launched, missing_for_vllm
from paceline.specdecode.launching import vllm_program

EngineName = Literal["auto", "embedded", "vllm"]
_GPU_SHARE = 0.9  # of the memory that is free


@dataclass(frozen=True)
class Runner:
    device: torch.device
    vllm: bool
    compiled: bool  # for the embedded engine

    @classmethod
    def of(cls, engine: EngineName) -> "Runner":
        """`auto` is vLLM where it is installed beside a GPU."""
        if engine not in get_args(EngineName):
            raise InputError(f"The engine is {engine!r}. Use one of {get_args(EngineName)}.")
        device = default_device()
        if engine == "vllm":
            vllm_program()  # It refuses a machine that cannot run vLLM.
        suits = engine == "auto" and device.type == "cuda" and not missing_for_vllm()
        return cls(device, engine == "vllm" or suits, has_compiler())

    @property
    def name(self) -> str:
        return "vllm" if self.vllm else "embedded"

    def open(self, result: Optimized, **options: Any) -> AbstractContextManager[Engine]:
        """With the draft, if `result` makes guesses. `options` are vLLM's."""
        result.check()
        if self.vllm:
            return self.served(result.deployment, **options)
        draft = result.deployment.most_guesses > 0
        return result.load_engine(self.device, draft=draft, compiled=self.compiled)

    def served(self, deployment: Deployment, **options: Any) -> AbstractContextManager[Engine]:
        if self.device.type == "cuda":
            gc.collect()
            share = _GPU_SHARE * free_bytes(self.device) / torch.cuda.mem_get_info()[1]
            options["gpu_memory_utilization"] = round(share, 2)
        return launched(replace(deployment, options={**deployment.options, **options}))
