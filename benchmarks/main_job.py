"""The main job against its targets, through the commands that users run.

python benchmarks/main_job.py MODEL --train TRAIN.jsonl --test TEST.jsonl --out DIR
"""

import argparse
import json
import resource
import subprocess
import sys
import time
from typing import Any

from paceline.cli.duration import parse_duration


def paceline(*arguments: str) -> list[Any]:
    command = [sys.executable, "-m", "paceline.cli", *arguments, "--json"]
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    return [json.loads(line) for line in output.splitlines()]


def run(given: argparse.Namespace) -> bool:
    started, budget = time.monotonic(), parse_duration(given.budget)
    paceline(
        "optimize", given.model, "--data", given.train, "--out", given.out, "--budget", given.budget
    )
    seconds = time.monotonic() - started
    test = [given.out, "--data", given.test, "--limit", given.limit, "--max-new-tokens", "128"]
    [bench] = paceline("bench", *test, "--runs", "1")
    drafted, plain = paceline("generate", *test), paceline("generate", *test, "--no-draft")
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * unit / 1e9

    figures: list[tuple[str, float, Any, Any]] = [  # name, measured, least, most
        ("Speedup over transformers", bench["speedup"], 3, None),
        ("Acceptance length", bench["acceptance_length"], 3 if budget >= 3600 else 2.5, None),
        ("KL, nats a token", bench["kl"], None, 0.02),
        ("Answers that the draft changed", sum(map(dict.__ne__, drafted, plain)), None, 0),
        ("Seconds for optimize", seconds, None, budget),
        ("Peak host memory, GB", peak, None, 8),
    ]
    print(json.dumps(bench))
    all_met = True
    for name, value, least, most in figures:
        met = value >= least if most is None else value <= most
        target = f"at least {least}" if most is None else f"at most {most:g}"
        print(f"{name:32}{value:10.4g}   {target:14}{'' if met else 'MISSED'}")
        all_met &= met
    return all_met


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    for option in ("--train", "--test", "--out"):
        parser.add_argument(option, required=True)
    parser.add_argument("--budget", default="10m")
    parser.add_argument("--limit", default="20", help="test prompts")
    sys.exit(0 if run(parser.parse_args()) else 1)
