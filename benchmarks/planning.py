"""`plan` beside lightbinpack and seqpacker. Each time is the best of several calls.

uv run --with lightbinpack --with seqpacker python benchmarks/planning.py [--data FILES --model M]
"""

import argparse
import sys
import timeit
from collections.abc import Callable
from typing import Any

import lightbinpack
import numpy as np
import seqpacker
from transformers import AutoTokenizer

from paceline.seqpack import load_examples, plan

CAPACITY = 4096


def milliseconds(call: Callable[[], object], count: int) -> float:
    """With the garbage collector off, which favours a peer that returns lists."""
    call()
    return 1000 * min(timeit.repeat(call, number=1, repeat=500 if count < 10**4 else 5))


def compare(name: str, lengths: Any) -> bool:
    listed, count, packer = lengths.tolist(), len(lengths), seqpacker.Packer(CAPACITY)
    calls = [lambda: plan(lengths, CAPACITY), lambda: plan(listed, CAPACITY)]
    peers = [
        lambda: lightbinpack.pack(listed, CAPACITY, strategy="obfd"),
        lambda: packer.pack_flat(lengths),
    ]
    times = [milliseconds(call, count) for call in calls + peers * (count <= 10**6)]
    ours, least = calls[0]().num_bins, -(-lengths.sum() // CAPACITY)
    theirs = len(peers[0]()) if count <= 10**6 else ours
    cells = [f"{time:.3g}" for time in times] + ["-"] * (4 - len(times))
    bins = [f"+{ours / least - 1:.3%}", f"+{theirs / least - 1:.3%}" if count <= 10**6 else "-"]
    print(f"| {' | '.join([name, f'{count:,}', *cells, *bins])} |", flush=True)
    if count == 10**6:
        return ours <= theirs and times[2] >= 10 * times[1]
    return ours <= theirs and times[0] <= min(times[2:], default=times[0])


def main(given: argparse.Namespace) -> bool:
    random = np.random.default_rng(0)
    draws: dict[str, Callable[[int], Any]] = {
        "lognormal(6, 1)": lambda count: random.lognormal(6, 1, count),
        "lognormal(7, 0.5)": lambda count: random.lognormal(7, 0.5, count),
        "uniform 1,024 to 2,048": lambda count: random.integers(1024, 2049, count),
    }
    if given.data:
        real = load_examples(given.data, AutoTokenizer.from_pretrained(given.model)).lengths
        draws["real, resampled"] = lambda count: random.choice(real, count)
    print(
        "| Lengths | Count | Array, ms | List | lightbinpack | seqpacker | Bins | lightbinpack's |"
    )
    met = [
        compare(name, np.clip(draw(count).astype(np.int64), 1, CAPACITY))
        for count in (512, 10**6, 10**7)
        for name, draw in draws.items()
    ]
    return all(met)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", nargs="+", help="files whose real lengths are also planned")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    sys.exit(0 if main(parser.parse_args()) else "A target was missed.")
