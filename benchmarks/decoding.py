"""The embedded engine beside `transformers.generate` and llama.cpp's Q8_0, on a CPU.

uv run --with gguf python benchmarks/decoding.py DIR --test TEST.jsonl --unlike OTHER.jsonl

DIR is what `optimize` wrote. A model's name in its place is rounded to INT8, and has no draft.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from itertools import chain
from pathlib import Path
from statistics import mean, median

import torch

import llama_cpp
from paceline.pipelines.baseline import Baseline
from paceline.pipelines.machine import Throughput
from paceline.pipelines.output import Optimized
from paceline.pipelines.progress import silent
from paceline.pipelines.source import Source
from paceline.pipelines.timing import Timed, Timing, race
from paceline.quant import quantize
from paceline.seqpack import read_prompts
from paceline.specdecode import Decoding, EmbeddedEngine

CPU, CASES = torch.device("cpu"), ("lone", "batch", "long", "unlike", "start")


def rounded(name: str, folder: Path) -> Optimized:
    source, result = Source.open(name), Optimized(folder, name)
    quantize(model := source.load())
    source.save_quantized(model, result.target)
    result.write_manifest()
    return result


def floor_share(engine: EmbeddedEngine, plain: Timing) -> float:
    """The time to read every matrix once, over the time of a plain pass."""
    weights = [w for run in engine.target.body.layers for x in run.layers for w in x.weights]
    read = sum(weight.nbytes for weight in [*weights, engine.target.head.weight])
    return read / Throughput.measure(CPU).bytes_per_second / median(plain.gaps)


def first_token_seconds(folder: Path) -> float:
    command = [
        sys.executable,
        "-m",
        "paceline.cli",
        "generate",
        str(folder),
        "Why is the sky blue?",
    ]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        process.stdout.read(1)
        seconds = time.perf_counter() - started
        process.communicate()
    return seconds


def main(given: argparse.Namespace, scratch: Path) -> None:
    result = (
        Optimized.open(given.model)
        if Path(given.model, "paceline.json").exists()
        else rounded(given.model, scratch)
    )
    guesses, original = (
        result.deployment.most_guesses,
        Source.open(result.model).load(torch.float32),
    )
    engine = result.load_engine(CPU, draft=guesses > 0, compiled=True)
    llama_cpp.write_gguf(original, file := scratch / "model.gguf")
    tests = [result.source.encode(p) for p in read_prompts(given.test, limit=64)]

    def compare(
        case: str, prompts: list[list[int]], decoding: Decoding, peers: bool = True
    ) -> None:
        sides: dict[str, tuple[Timed, Timing]] = {"plain": (engine, Timing(decoding))}
        if guesses:
            sides["draft"] = engine, Timing(replace(decoding, speculative_tokens=guesses))
        if peers:
            sides["transformers"] = Baseline(original, engine.stop_tokens), Timing(decoding)
        race(list(sides.values()), prompts, math.inf, "", silent)
        figures = {name: timing.tokens_per_second() for name, (_, timing) in sides.items()}
        plain, last = sides["plain"][1], sides["draft" if guesses else "plain"][1]
        if peers and decoding.batch_size == 1:
            prompt = round(mean(map(len, prompts)))
            answer = round(mean(len(c.token_ids) for c in plain.completions))
            runs = min(len(prompts), 3)
            figures["llama.cpp"] = llama_cpp.tokens_per_second(file, prompt, answer, runs)
            figures["share of the floor"] = floor_share(engine, plain)
        figures |= {"acceptance": last.acceptance.length, "first token": median(last.waits)}
        figures["ms a token"] = 1000 * median(last.gaps)
        print(
            json.dumps({"case": case, **{k: round(x, 2) for k, x in figures.items()}}), flush=True
        )

    lone = Decoding(given.max_new_tokens)
    if "lone" in given.cases:
        compare("batch 1", tests[: given.limit], lone)
    if "batch" in given.cases:
        compare("batch 64", tests, replace(lone, batch_size=64))
    if "long" in given.cases:  # Earlier questions stand before the last.
        compare("2,000-token prompt", [list(chain(*tests))[-2000:]], lone)
    for name in given.unlike if "unlike" in given.cases else ():
        prompts = [result.source.encode(p) for p in read_prompts(name, limit=given.limit)]
        compare(Path(name).stem, prompts, lone, peers=False)
    if "start" in given.cases:
        seconds = [round(first_token_seconds(result.folder), 1) for _ in range(2)]
        print(json.dumps({"case": "seconds to the first token of `generate`", "runs": seconds}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--test", required=True)
    parser.add_argument("--unlike", nargs="*", default=[], help="prompts unlike the draft's data")
    parser.add_argument("--limit", type=int, default=10)
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args(), Path(folder))
