"""Decoding at a real model's shapes, from random weights, with no download.

python benchmarks/shapes.py --model qwen3-8b
"""

import argparse
import json
import tempfile
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from paceline.pipelines.baseline import Baseline
from paceline.pipelines.machine import default_device, describe
from paceline.pipelines.timing import Timed, Timing
from paceline.quant import load_quantized, quantize, save_quantized
from paceline.specdecode import Decoding, EmbeddedEngine, compute_dtype

SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
MODELS = {
    "smollm2-135m": ("llama", (49152, 576, 1536, 30, 9, 3)),
    "qwen3-8b": ("qwen3", (151936, 4096, 12288, 36, 32, 8)),
    "qwen3-8b-8-layers": ("qwen3", (151936, 4096, 12288, 8, 32, 8)),  # whose AdamW fits in 80 GB
}


def random_model(name: str, device: torch.device, dtype: torch.dtype) -> Any:
    family, sizes = MODELS[name]
    config = AutoConfig.for_model(family, **dict(zip(SIZES, sizes, strict=True)))
    torch.manual_seed(0)
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def run(name: str, batch_size: int, new_tokens: int) -> None:
    device = default_device()
    print(describe(device))
    model = random_model(name, device, compute_dtype(device))
    prompts = torch.randint(model.config.vocab_size, (batch_size, 96)).tolist()

    def measure(side: str, engine: Timed) -> None:
        for size in (1, batch_size):
            for tokens in (8, new_tokens):  # The first run compiles.
                (timing := Timing(Decoding(tokens, batch_size=size))).add(engine, prompts[:size])
            figures = {
                "tokens_per_second": round(timing.tokens_per_second(), 1),
                "seconds until all have a token": round(max(timing.waits), 2),
            }
            print(json.dumps({"side": side, "batch": size} | figures), flush=True)

    measure("transformers", Baseline(model, stop_tokens=()))
    measure("float engine", EmbeddedEngine(model, device=device, stop_tokens=()))
    quantize(model)
    with tempfile.TemporaryDirectory() as folder:
        save_quantized(model, folder)
        target = load_quantized(folder)
    measure("INT8 engine", EmbeddedEngine(target, device=device, stop_tokens=()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, required=True)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--max-new-tokens", type=int, default=128)
    given = parser.parse_args()
    run(given.model, given.batch_size, given.max_new_tokens)
