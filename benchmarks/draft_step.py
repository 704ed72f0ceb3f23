"""Draft training beside speculators: supervised tokens/s, step memory, and time to acceptance 2.

make peers
python benchmarks/draft_step.py MODEL --answers RUN/answers.safetensors --ours 15 --theirs 300
python benchmarks/draft_step.py qwen3-8b --rows 4096 --methods eagle3 dflash dspark

Both train an EAGLE-3 draft of one shape for three steps on the same rows, from stored states, with
fused AdamW. A `draft` recipe writes the answers. A name from `shapes.py` stands for random weights
and states.
"""

import argparse
import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file

from paceline.draft import default_taps, load_draft, save_draft
from paceline.pipelines.answers import Answers
from paceline.pipelines.design import Design
from paceline.pipelines.machine import describe
from paceline.pipelines.recipe_file import draft_settings
from paceline.pipelines.source import Source
from paceline.pipelines.student import Student
from paceline.seqpack import Example
from paceline.specdecode import compute_dtype
from paceline.train import Schedule
from shapes import MODELS, random_model
from stepping import DEVICE, Tick, now, step_memory

PEER = Path(__file__).parent.parent / ".tools" / "speculators" / "bin" / "python"
GUESSES = 3


def student_of(target: Any, answers: Answers, **settings: Any) -> Student:
    design = Design.of(draft_settings(settings), target.config)
    return Student(target, design, answers, [], DEVICE)


def made_up(target: Any, method: Any) -> Answers:
    width, taps = target.config.hidden_size, default_taps(target.config.num_hidden_layers, method)
    examples = []
    for length in np.random.default_rng(0).lognormal(6, 0.5, 200).astype(int).tolist():
        states = torch.randn(length, len(taps) + 1, width, dtype=torch.bfloat16)
        features = {"taps": states[:, 1:].clone(), "final": states[:, 0].clone()}
        mask = torch.arange(length) > 0.4 * length
        examples.append(Example(torch.randint(1000, (length,)), mask, features))
    return Answers(examples, [])


def time_paceline(student: Student, steps: int) -> dict[str, float]:
    def run(tick: Tick) -> None:
        tick()
        for _ in islice(
            student.steps(Schedule(10**6)), steps if DEVICE.type == "cuda" else 2
        ):  # It compiles.
            tick()

    memory, started = step_memory(run), now()
    tokens = sum(step.tokens for step in islice(student.steps(Schedule(10**6)), steps))
    return {"tokens_per_second": round(tokens / (now() - started), 1), "step_gb": round(memory, 3)}


def speculators(student: Student, target: Any, folder: Path, steps: int, *options: str) -> Any:
    """Hand over the draft's shape and the rows of the first `steps` steps."""
    save_draft(student.draft, folder / "shape", folder / "target", target)
    passes = (student.answers.rows(student.capacity, number) for number in range(steps))
    rows = list(islice((row for one in passes for row in one), steps))
    (folder / "rows.json").write_text(json.dumps(rows))
    command: list[Any] = [PEER, Path(__file__).parent / "speculators_step.py", folder, *options]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    output = subprocess.run(command, env=offline, stdout=subprocess.PIPE, check=True)
    return json.loads(output.stdout.splitlines()[-1])


def race(target: Any, answers: Answers, folder: Path, job: Any) -> Iterator[dict[str, Any]]:
    """Each side's held-out acceptance length after runs of set times, with the rate run down."""
    runs = [("paceline", time) for time in job.ours] + [("speculators", t) for t in job.theirs]
    for name, seconds in runs:
        started = now()
        student = student_of(target, answers, guesses=GUESSES)
        if name == "paceline":  # Its time includes priming.
            for _ in student.steps(Schedule(10**6, seconds - (now() - started))):
                pass
        else:
            speculators(student, target, folder, 20 * seconds, "--seconds", str(seconds))
            student.draft = load_draft(folder / "trained", target).to(DEVICE, torch.float32)
        length = round(student.acceptance_length(), 3)
        yield {"name": name, "seconds": seconds, "acceptance_length": length}


def main(job: Any, folder: Path) -> Iterator[dict[str, Any]]:
    if job.model in MODELS:
        target = random_model(job.model, torch.device("meta"), compute_dtype(DEVICE))
        for part in (target.model.embed_tokens, target.lm_head):
            torch.nn.init.normal_(part.to_empty(device="cpu").weight, std=0.02)
        answers = made_up(target, "eagle3")
    else:
        target, answers = Source.open(job.model).load(), Answers.load(job.answers)
    answers.save(folder / "answers.safetensors")
    ends = {
        "model.embed_tokens.weight": target.model.embed_tokens.weight,
        "lm_head.weight": target.lm_head.weight.clone(),
        "model.norm.weight": torch.ones(target.config.hidden_size),
    }
    target.config.save_pretrained(folder / "target")
    save_file(ends, folder / "target" / "model.safetensors")

    for rows in job.rows:
        for size in (None, target.config.vocab_size):
            settings = {"capacity": rows, "draft_vocab_size": size, "loss": "kl"}
            student = student_of(target, answers, guesses=GUESSES, **settings)
            steps = max(job.tokens // rows // (4 if size else 1), 2)
            case = {"row": rows, "vocabulary": student.draft.config.draft_vocab_size}
            yield case | {"name": "paceline"} | time_paceline(student, steps)
            student.optimizer.state.clear()
            student.draft.cpu()
            torch.cuda.empty_cache()
            yield case | {"name": "speculators"} | speculators(student, target, folder, steps)
        for method in set(job.methods) - {"eagle3"}:
            student = student_of(target, made_up(target, method), method=method, capacity=rows)
            yield {"row": rows, "name": f"paceline {method}"} | time_paceline(student, 10)
    yield from race(target, answers, folder, job)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--answers", type=Path)
    parser.add_argument("--rows", type=int, nargs="*", default=[512, 2048], help="tokens in one")
    parser.add_argument("--tokens", type=int, default=16_384 if DEVICE.type == "cpu" else 400_000)
    parser.add_argument("--methods", nargs="+", default=["eagle3"])
    for side in ("--ours", "--theirs"):
        parser.add_argument(side, type=int, nargs="+", default=[], help="seconds to train for")
    print(describe(DEVICE))
    with tempfile.TemporaryDirectory() as scratch:
        for line in main(parser.parse_args(), Path(scratch)):
            print(json.dumps(line), flush=True)
