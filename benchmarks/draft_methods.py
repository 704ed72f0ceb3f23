"""Each draft method's acceptance length on each prompt set, after equal training time.

python benchmarks/draft_methods.py MODEL --sets TRAIN.jsonl:TEST.jsonl ...

The methods learn from the same answers. Each is scored on the target's answers to the test prompts.
"""

import argparse
import json
from dataclasses import replace
from typing import Any, get_args

from paceline.draft import Method, acceptance_length, default_taps
from paceline.pipelines.answering import Answering, answer
from paceline.pipelines.budget import Costs
from paceline.pipelines.design import Design
from paceline.pipelines.drafting import train_draft
from paceline.pipelines.machine import default_device
from paceline.pipelines.progress import silent
from paceline.pipelines.prompts import load_prompts
from paceline.pipelines.recipe_file import draft_settings
from paceline.pipelines.source import Source
from paceline.pipelines.student import Student
from paceline.seqpack import Example, collate, read_prompts
from paceline.specdecode import Decoding


def main(job: Any) -> None:
    source, device = Source.open(job.model).for_engine(), default_device()
    target, costs = source.load_served(), Costs.estimate(source, device)
    engine = source.engine(target, None, device, compiled=True)
    engine.generate([[0]], Decoding(2))
    taps = default_taps(source.config.get_text_config().num_hidden_layers, "dflash")
    for train, test in (pair.split(":") for pair in job.sets):
        prompts = load_prompts(train, source, 5000).train
        asked = Answering(taps, seconds=job.answering, seconds_per_token=costs.batched_token)
        answers = answer(engine, prompts, asked, silent)
        unseen = [source.encode(prompt) for prompt in read_prompts(test, limit=job.limit)]
        written = engine.generate(unseen, Decoding(128, batch_size=job.limit, keep_states=taps))
        tests = [completion.as_example() for completion in written]
        for method, primed in [*((name, True) for name in get_args(Method)), ("eagle3", False)]:
            design = Design.of(draft_settings({"method": method}), source.config)
            kept = [taps.index(tap) for tap in design.taps]

            def narrowed(examples: Any, kept: list[int] = kept) -> list[Example]:
                return [
                    replace(x, features={**x.features, "taps": x.features["taps"][:, kept]})
                    for x in examples
                ]

            own = replace(
                answers, train=narrowed(answers.train), held_out=narrowed(answers.held_out)
            )
            student = Student(target, design, own, prompts, device, primed)
            train_draft(student, job.training, silent)
            batches = (collate([example], device) for example in narrowed(tests))
            length = acceptance_length(student.draft, student.objective, batches, job.guesses)
            row = {"test": test, "answer_tokens": answers.tokens, "method": method}
            row |= {} if primed else {"primed": False}
            print(json.dumps(row | {"acceptance_length": round(length, 2)}), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--sets", nargs="+", required=True)
    parser.add_argument("--answering", type=float, default=60, help="seconds")
    parser.add_argument("--training", type=float, default=25, help="seconds")
    parser.add_argument("--limit", type=int, default=32, help="test prompts")
    parser.add_argument("--guesses", type=int, default=4)
    main(parser.parse_args())
