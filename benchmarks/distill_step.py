"""The INT4 distillation step beside ModelOpt's, from random weights and made-up chats.

python benchmarks/distill_step.py smollm2-135m

Each side gets the same chats in each step. ModelOpt trains every weight against a second model,
with its weight cache on, no padding, and logits only for the answers. Its fused loss is Liger's,
which needs a GPU, and is used where it is installed.
"""

import argparse
import copy
import gc
import json
import multiprocessing
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

from paceline import quant
from paceline.quant.placing import modelopt
from paceline.seqpack import Example, collate, final_states
from paceline.specdecode import compute_dtype
from paceline.train import mixed_precision
from paceline.train.step import backward_step
from shapes import MODELS, random_model
from stepping import DEVICE, Tick, now, step_memory

PROMPT, GROUP = 48, 64
Step = Callable[[list[Example]], None]


def ours(model: Any, row: int, scales: bool = True, stored: bool = False) -> Step:
    quant.quantize(model, quant.Scheme("int4", group_size=GROUP))
    quant.fit(model, collate(chats(model.config.vocab_size, 64), DEVICE))
    quant.train_scales(model)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(parameter.requires_grad and (scales or "_gain" not in name))
    objective, optimizer = quant.Distillation(model), quant.optimizer_for(model)

    teacher: list[torch.Tensor] = []  # If `stored`, only the first step runs the original.

    def step(examples: list[Example]) -> None:
        rows = [collate(examples[i : i + row], DEVICE) for i in range(0, len(examples), row)]
        if stored and not teacher:
            with torch.no_grad(), objective.reference.swapped_in():
                teacher.extend(final_states(model, batch) for batch in rows)
        if stored:
            rows = [
                replace(b, features={quant.TEACHER: x}) for b, x in zip(rows, teacher, strict=True)
            ]
        backward_step(model, objective, rows, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def theirs(model: Any, row: int) -> Step:
    teacher = copy.deepcopy(model)
    with modelopt() as mtq:
        from modelopt.torch.distill import LogitsDistillationLoss

        config = copy.deepcopy(mtq.INT4_BLOCKWISE_WEIGHT_ONLY_CFG)
        for entry in config["quant_cfg"]:
            if "block_sizes" in (entry.get("cfg") or {}):
                entry["cfg"]["block_sizes"][-1] = GROUP
        mtq.quantize(model.float().requires_grad_(), config)
    mtq.utils.enable_weight_cache(model)
    optimizer, heads = (
        torch.optim.AdamW(model.parameters(), 1e-5, fused=True),
        (model.lm_head, teacher.lm_head),
    )

    def loss(states: Any, target: Any) -> Any:
        if DEVICE.type == "cuda" and find_spec("liger_kernel"):
            from liger_kernel.transformers import LigerFusedLinearJSD

            return LigerFusedLinearJSD(jsd_beta=0.0)(
                states, heads[0].weight, target, heads[1].weight, None
            )
        return LogitsDistillationLoss()(heads[0](states), heads[1](target))

    def step(examples: list[Example]) -> None:
        with mtq.utils.weight_cache_scope(model):
            for ids in torch.stack([x.input_ids for x in examples]).to(DEVICE).split(row):
                with mixed_precision(DEVICE):
                    both = (m.model(ids, use_cache=False)[0] for m in (model, teacher))
                    value = loss(*(x[:, PROMPT - 1 : -1].flatten(0, 1) for x in both))
                value.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def chats(vocabulary: int, tokens: int, length: int = 256) -> list[Example]:
    """All as long, which spares the peer any padding. Half of each prompt is a system prompt."""
    rows = torch.randint(vocabulary, (max(tokens // length, 1), min(length, tokens)))
    rows[:, : PROMPT // 2] = rows[0, : PROMPT // 2].clone()
    return [Example(ids, torch.arange(len(ids)) >= PROMPT) for ids in rows]


def held_gb() -> float:
    storages = [
        x.untyped_storage()
        for x in gc.get_objects()
        if type(x) in (torch.Tensor, torch.nn.Parameter)
    ]
    return sum({s.data_ptr(): s.nbytes() for s in storages}.values()) / 1e9


def measure(make: Callable[[Any], Step], options: argparse.Namespace) -> dict[str, float]:
    gc.collect()
    model = random_model(options.model, DEVICE, compute_dtype(DEVICE)).requires_grad_(False)
    step, examples = make(model), chats(model.config.vocab_size, options.tokens)

    def run(tick: Tick) -> None:
        tick()
        for _ in range(2):
            step(examples)
            tick()

    peak = step_memory(run) + (held_gb() if DEVICE.type == "cpu" else 0)
    started = now()
    for _ in range(options.steps):
        step(examples)
    speed = options.steps * options.tokens / (now() - started)
    return {"tokens_per_second": round(speed, 1), "peak_gb": round(peak, 2)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--tokens", type=int, default=1024, help="in a step")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--only", default="", help="a pattern for the sides to run")
    options = parser.parse_args()
    whole = options.tokens // 256
    sides: dict[str, Callable[[Any], Step]] = {
        "paceline": partial(ours, row=whole),
        "paceline, norms only": partial(ours, row=whole, scales=False),
        "paceline, stored teacher": partial(ours, row=whole, stored=True),
        "paceline, norms only, stored teacher": partial(ours, row=whole, scales=False, stored=True),
        "modelopt, one microbatch": partial(theirs, row=whole),
        "modelopt, one chat a microbatch": partial(theirs, row=1),
    }
    for name in filter(re.compile(options.only).search, sides):
        try:  # In a process of its own, or an earlier side's model would count as its memory.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                figures = process.submit(measure, sides[name], options).result()
            print(json.dumps({"side": name, **figures}), flush=True)
        except torch.OutOfMemoryError:
            print(json.dumps({"side": name, "out_of_memory": True}), flush=True)
