"""The SFT step beside transformers' Trainer and TRL: trained tokens/s, and a step's memory.

uv run --with trl python benchmarks/sft_step.py MODEL --data FILE
python benchmarks/sft_step.py qwen3-8b --lora --only paceline trainer-padded

Each makes one pass over the same examples, with the same mean tokens a step, fused AdamW and no
activation checkpointing. A name from `shapes.py` stands for random weights and made-up examples.
"""

import argparse
import json
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from multiprocessing import get_context
from typing import Any

import numpy as np
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from paceline.pipelines.machine import describe
from paceline.seqpack import Example, PackingCollator, collate, load_examples, plan, sft_objective
from paceline.specdecode import compute_dtype
from paceline.train import Schedule, train
from shapes import MODELS, random_model
from stepping import DEVICE, Tick, now, step_memory

RATE = 1e-6


def paceline(model: Any, examples: list[Example], job: Any, epochs: int, tick: Tick) -> None:
    rows = plan([len(example) for example in examples], job.capacity, seed=0).bins() * epochs
    steps = ([collate([examples[item] for item in row], DEVICE)] for row in rows)
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trained, RATE, fused=True)
    tick()
    for _ in train(model, sft_objective, steps, [optimizer], Schedule(len(rows))):
        tick()


def _row(example: Example) -> dict[str, list[int]]:
    labels = example.input_ids.where(example.loss_mask, -100)
    return {"input_ids": example.input_ids.tolist(), "labels": labels.tolist()}


def _padded(examples: list[Example]) -> dict[str, torch.Tensor]:
    pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
    return {
        "input_ids": pad([e.input_ids for e in examples]),
        "attention_mask": pad([torch.ones_like(e.input_ids) for e in examples]),
        "labels": pad([e.input_ids.where(e.loss_mask, -100) for e in examples], padding_value=-100),
    }


def _run(kind: Any, config: Any, tick: Tick, settings: dict[str, Any], **parts: Any) -> None:
    class Ticks(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            tick()

        on_step_end = on_train_begin

    with tempfile.TemporaryDirectory() as folder:
        arguments = config(
            folder,
            learning_rate=RATE,
            optim="adamw_torch_fused",
            bf16=DEVICE.type == "cuda",
            activation_checkpointing=False,
            train_sampling_strategy="sequential",
            dataloader_pin_memory=DEVICE.type == "cuda",
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
            report_to="none",
            **settings,
        )
        trainer = kind(args=arguments, callbacks=[Ticks()], **parts)
        trainer.remove_callback(PrinterCallback)
        trainer.train()


def trainer(
    model: Any,
    examples: list[Example],
    job: Any,
    epochs: int,
    tick: Tick,
    batching: str,
    liger: bool = False,
) -> None:
    size = 1 if batching == "single" else job.batch_size
    settings = {
        "num_train_epochs": epochs,
        "per_device_train_batch_size": size,
        "gradient_accumulation_steps": job.batch_size // size,
        "use_liger_kernel": liger,
    }
    examples = sorted(examples, key=len) if batching == "sorted" else examples
    collator = PackingCollator(model) if batching == "packed" else _padded
    parts = {"model": model, "train_dataset": examples, "data_collator": collator}
    _run(Trainer, TrainingArguments, tick, settings, **parts)


def trl(model: Any, examples: list[Example], job: Any, epochs: int, tick: Tick, rows: int) -> None:
    """Without FlashAttention its cost is the square of the row, so shorter rows suit it."""
    from datasets import Dataset, disable_progress_bars
    from trl import SFTConfig, SFTTrainer

    disable_progress_bars()
    length = max(job.capacity // rows, *map(len, examples))
    settings = {
        "num_train_epochs": epochs,
        "packing": True,
        "max_length": length,
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": round(job.capacity / length) if epochs == 1 else 99,
    }
    data = Dataset.from_list(list(map(_row, examples)))
    _run(SFTTrainer, SFTConfig, tick, settings, model=model, train_dataset=data)


CONTENDERS: dict[str, Any] = {
    "paceline": paceline,
    "trainer-padded": partial(trainer, batching="padded"),
    "trainer-sorted": partial(trainer, batching="sorted"),
    "trainer-single": partial(trainer, batching="single"),
    "trainer-collator": partial(trainer, batching="packed"),
    "liger-padded": partial(trainer, batching="padded", liger=True),
    "liger-sorted": partial(trainer, batching="sorted", liger=True),
    "trl-packed": partial(trl, rows=1),
    "trl-short-rows": partial(trl, rows=3),
}


def measure(
    name: str, job: Any, examples: list[Example], typical: list[Example]
) -> dict[str, float]:
    dtype = compute_dtype(DEVICE) if job.lora else torch.float32
    if job.model in MODELS:
        model = random_model(job.model, DEVICE, dtype)
    else:
        model = AutoModelForCausalLM.from_pretrained(job.model, dtype=dtype, device_map=DEVICE)
    if job.lora:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(
            model, LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
        )
    model.train().config.use_cache = False
    one_step = argparse.Namespace(**vars(job) | {"capacity": sum(map(len, typical))})
    memory = step_memory(partial(CONTENDERS[name], model, typical, one_step, 2))  # and warm-up
    times: list[float] = []
    CONTENDERS[name](model, examples, job, 1, lambda: times.append(now()))
    speed = sum(int(example.loss_mask[1:].sum()) for example in examples) / (times[-1] - times[0])
    return {"tokens_per_second": round(speed, 1), "step_gb": round(memory, 2)}


def draw_examples(job: Any) -> list[Example]:
    random, count = np.random.default_rng(0), job.batch_size * job.steps
    if job.data:
        found = load_examples(job.data, AutoTokenizer.from_pretrained(job.model)).fit(4096)
        return list(found.select(random.permutation(len(found))[:count]))
    lengths = random.lognormal(5.5, 0.5, count).astype(int).tolist()
    return [Example(torch.randint(1000, (n,)), torch.arange(n) > 0.4 * n) for n in lengths]


def main(job: Any) -> None:
    examples = draw_examples(job)
    batches = [examples[i : i + job.batch_size] for i in range(0, len(examples), job.batch_size)]
    padded = [len(batch) * max(map(len, batch)) for batch in batches]
    real = [sum(map(len, batch)) for batch in batches]
    typical = batches[np.argsort(np.divide(padded, real))[(len(batches) - 1) // 2]]
    job.capacity = max(int(1.01 * np.mean(real)), *map(len, examples))
    print(f"{describe(DEVICE)}: {sum(real)} tokens, {sum(padded) / sum(real):.2f}x once padded")
    for name in job.only:
        with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
            figures = fresh.submit(measure, name, job, examples, typical).result()
        print(json.dumps({"name": name} | figures), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--data")
    parser.add_argument("--batch-size", type=int, default=8, help="the Trainer's default")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--lora", action="store_true")
    missing = {"trl": not find_spec("trl"), "liger": not find_spec("liger_kernel")}
    usable = [name for name in CONTENDERS if not missing.get(name.split("-")[0])]
    parser.add_argument("--only", nargs="+", choices=usable, default=usable)
    main(parser.parse_args())
