"""4-bit quality beside llm-compressor's GPTQ and AWQ, and GSM8K accuracy.

python benchmarks/quant_quality.py MODEL --format int4 --work DIR \
    --train chat-train.jsonl --test chat-test.jsonl gsm8k-test.jsonl --gsm8k gsm8k-test.jsonl

Checkpoints that are already in --work are not made again. `make quant-peers` installs the peer.
"""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from paceline import quant
from paceline.pipelines.candidate import packed
from paceline.pipelines.machine import available_device
from paceline.pipelines.source import Source
from paceline.pipelines.texts import first_tokens
from paceline.seqpack import Head, linear_kl, load_examples, read_prompts, scoring_states
from paceline.specdecode import Decoding

HERE, DEVICE = Path(__file__).parent, available_device()
PEER_PYTHON = HERE.parent / ".tools/llmcompressor/bin/python"


def checkpoint(method: str, source: Source, options: argparse.Namespace) -> Path:
    folder: Path = options.work / f"{Path(options.model).name}-{options.format}-{method}"
    target = folder / "target" if method == "paceline" else folder
    if (target / "config.json").exists():
        return target
    examples = load_examples(options.train, source.tokenizer)
    if method == "paceline":
        command = [sys.executable, "-m", "paceline.cli", "quantize", options.model, "--out", folder]
        command += ["--format", options.format, "--data", options.train, "--recover"]
        # With no limit, no layer is kept in floats, so the size is the peers'.
        subprocess.run([*command, "--budget", options.budget, "--max-kl", "100"], check=True)
    elif method == "rounded":
        model = source.load(torch.float32)
        batches = packed(first_tokens(examples, 2048), model.device)
        quant.quantize(model, options.format, batches, source.stored_dtype)
        source.save_quantized(model, folder)
    else:
        tokens = options.work / f"{method}.json"
        count = options.gptq_tokens if method == "gptq" else options.awq_tokens
        rows = [x.input_ids.tolist() for x in first_tokens(examples, count)]
        tokens.write_text(json.dumps(rows))
        widths = source.config.hidden_size, source.config.intermediate_size
        sizes = [16] if options.format == "nvfp4" else [128, 64, 32]
        group = next(size for size in sizes if not any(width % size for width in widths))
        command = [PEER_PYTHON, HERE / "llmcompressor_run.py", options.model, method]
        subprocess.run([*command, options.format, str(group), tokens, folder], check=True)
    return target


def in_transformers(folder: Path) -> Any:
    """Every checkpoint is judged as transformers and compressed-tensors run it."""
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model.hf_quantizer.compressor.decompress_model(model)
    return torch.nn.Module.to(model, DEVICE, torch.float32)


def accuracy(source: Source, data: str, count: int) -> float:
    """Zero-shot and greedy: the last number of the answer must be the reference's."""

    def last_number(text: str) -> list[str]:
        return [
            x.removesuffix(".00") for x in re.findall(r"\d+(?:\.\d+)?", text.replace(",", ""))[-1:]
        ]

    prompts = read_prompts(data, limit=count)
    engine = source.engine(source.load_served(), None, DEVICE, False)
    answers = engine.generate([source.encode(p) for p in prompts], Decoding(256, batch_size=50))
    texts = (str(source.tokenizer.decode(answer.token_ids)) for answer in answers)
    right = [last_number(t) == last_number(p.answer) for t, p in zip(texts, prompts, strict=True)]
    return sum(right) / len(right)


@torch.no_grad()
def main(options: argparse.Namespace) -> None:
    options.work.mkdir(parents=True, exist_ok=True)
    source = Source.open(options.model)
    folders = {method: checkpoint(method, source, options) for method in options.methods}
    original: Any = source.load(torch.float32).to(DEVICE)
    head, tests = Head.of(original), {}
    for file in options.test:
        batches = packed(
            first_tokens(load_examples(file, source.tokenizer), options.tokens), DEVICE
        )
        tests[Path(file).stem] = [(batch, scoring_states(original, batch)) for batch in batches]
    for method, folder in folders.items() if tests else ():
        model, figures = in_transformers(folder), {}
        for name, rows in tests.items():
            kl = sum(linear_kl(scoring_states(model, b), head, x, head)[0] for b, x in rows)
            figures[name] = round(float(kl) / sum(len(x) for _, x in rows), 4)
        print(json.dumps({"method": method, "kl": figures}), flush=True)
    if options.gsm8k:
        own = {m: Source.open(folders[m]) for m in ("rounded", "paceline") if m in folders}
        for method, model in ({"original": source} | own).items():
            score = accuracy(model, options.gsm8k, options.questions)
            print(json.dumps({"method": method, "gsm8k": score}), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--format", choices=["int4", "nvfp4"], required=True)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--train", required=True)
    parser.add_argument("--test", nargs="*", default=[])
    parser.add_argument("--tokens", type=int, default=8192, help="of each test file")
    parser.add_argument("--gptq-tokens", type=int, default=32768)
    parser.add_argument("--awq-tokens", type=int, default=2048, help="each is run 20 times")
    parser.add_argument("--gsm8k")
    parser.add_argument("--questions", type=int, default=100)
    parser.add_argument("--budget", default="20m")
    parser.add_argument("--methods", nargs="+", default=["paceline", "rounded", "gptq", "awq"])
    main(parser.parse_args())
