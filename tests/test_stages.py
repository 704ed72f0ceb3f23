import json
from html.parser import HTMLParser
from types import SimpleNamespace

import pytest

import tiny
from paceline.pipelines import timing
from paceline.pipelines.answering import Answering, answer
from paceline.pipelines.baseline import Baseline
from paceline.pipelines.output import Optimized
from paceline.pipelines.progress import silent
from paceline.pipelines.prompts import load_prompts
from paceline.pipelines.source import Source
from paceline.pipelines.tuning import choose, tuned
from paceline.report import (
    LayerShare,
    Measurement,
    Quantization,
    Report,
    Speculation,
    Training,
    stage_gains,
    write_report,
)
from paceline.specdecode import Acceptance, Completion, Decoding, EmbeddedEngine


def test_held_out_prompts_are_never_trained_on_and_long_ones_are_counted(tmp_path):
    rows = [{field: text} for text in tiny.questions(40) for field in ("question", "prompt")]
    data = tmp_path / "prompts.json"
    data.write_text(json.dumps([*rows, {"prompt": "long " * 200}]))
    prompts = load_prompts(data, Source("tiny", tiny.config(), tiny.tokenizer(), 1024), most=1000)
    assert (len(prompts.train), len(prompts.held_out), prompts.too_long) == (36, 4, 1)
    assert not any(prompt in prompts.train for prompt in prompts.held_out)


def test_with_time_to_spare_prompts_are_answered_again_by_sampling():
    engine = EmbeddedEngine(tiny.model(max_position_embeddings=24), stop_tokens=(), compiled=False)
    prompts = tiny.token_prompts(4, 5)
    answers = answer(engine, prompts, Answering(taps=(1,)), silent)
    greedy = engine.generate(prompts, Decoding())
    [held_out], train = answers.held_out, [x.input_ids.tolist() for x in answers.train]
    assert [train[0], held_out.input_ids.tolist()] in [
        [c.prompt_ids + c.token_ids[:-1] for c in order] for order in (greedy, greedy[::-1])
    ]
    assert len(set(map(tuple, train))) == 4
    assert len({tuple(tokens[:4]) for tokens in train}) == 1  # None answers the held-out prompt.


def test_latencies_come_from_when_each_answer_grew(monkeypatch):
    class Scripted:
        acceptance = Acceptance

        def stream(self, prompts, decoding):
            yield Completion(0, [1], [5])
            yield Completion(1, [1], [5], done=True)
            yield Completion(0, [1], [5, 6, 7, 8], done=True)

    monkeypatch.setattr(
        timing, "time", SimpleNamespace(perf_counter=iter([0, 2, 3, 8, 10]).__next__)
    )
    timed = timing.Timing(Decoding(batch_size=2))
    timed.add(Scripted(), [[1], [1]])
    assert (timed.waits, timed.gaps, timed.tokens_per_second()) == ([3, 2], [2], 0.5)


def test_the_baseline_writes_and_counts_the_same_tokens_as_the_engine():
    model, prompts, decoding = (
        tiny.model(),
        tiny.token_prompts(3, 20, 9),
        Decoding(30, batch_size=3),
    )
    model.generation_config.repetition_penalty = 5.0
    stop_tokens = set(range(0, 256, 12))
    engine = EmbeddedEngine(model, stop_tokens=stop_tokens, compiled=False)
    expected = [c.token_ids for c in engine.generate(prompts, decoding)]
    baseline = Baseline(model, stop_tokens).stream(prompts, decoding)
    assert [c.token_ids for c in baseline] == expected
    assert len(set(map(len, expected))) > 1


@pytest.mark.parametrize(
    ("speeds", "chosen"), [([50, 90, 100, 98, 96], 3), ([100, 99, 98], 0), ([99, 100, 98], 1)]
)
def test_the_longest_of_the_fastest_lengths_is_chosen_if_it_beats_no_draft(speeds, chosen):
    tried = [Speculation(length, speed, 1.0, [], 1) for length, speed in enumerate(speeds)]
    assert choose(tried).speculative_tokens == chosen


def test_each_batch_size_gets_its_own_length_and_vllm_is_told_of_all(tmp_path):
    speeds = {1: [50, 70, 90], 8: [300, 340, 310], 64: [900, 800, 700]}
    tried = [
        Speculation(n, s, 1.0, [], 1, size) for size in speeds for n, s in enumerate(speeds[size])
    ]
    result = tuned(Optimized(tmp_path, "original"), tried)
    result.write_manifest()
    assert Optimized.open(tmp_path) == result
    config = result.deployment.arguments["speculative_config"]
    assert (result.speculative_tokens, config["num_speculative_tokens"]) == (0, 2)
    assert config["num_speculative_tokens_per_batch_size"] == [[1, 2, 2], [3, 22, 1], [23, 64, 0]]


def test_shares_of_the_gain_add_up_and_a_stage_that_loses_has_none():
    stages = stage_gains({"a": 10, "b": 40, "c": 30, "d": 60})
    assert [s.speedup for s in stages] == [1, 4, 3, 6]
    assert [s.share_of_gain for s in stages] == pytest.approx([0, 2 / 3, 0, 1 / 3])


def test_the_page_is_self_contained_and_keeps_users_text_as_text(tmp_path):
    hostile = '<script src="x">&'
    speeds = dict.fromkeys(["original", "engine", "quantized", "draft"], 10.0)
    tried = [Speculation(0, 10.0, 1.0, [], 1), Speculation(1, 9.0, 1.5, [0.5], 1)]
    figures = 10.0, 1.0, 1.0, 0, 0.01, 0.9, 5, [0.01]
    conditions = "CPU", "float32", True, 1, 8, 0.0
    measured = Measurement(*figures, stage_gains(speeds), 1, tried, *conditions)
    training = Training("eagle3", 1, 2, 0, 3, 4, [2.0, 1.0], 3, [], 2, None)
    layers = [LayerShare(hostile, 1.0)]
    target = Quantization("int8", False, 0.01, 0.02, 0.9, 5, 2, 1, [], layers, [], False, 3.0)
    report = Report(hostile, hostile, "int8", hostile, 60, 50, 1, 0, target, training, measured)
    write_report(report, tmp_path)

    tags, links, text = [], [], []

    class Reader(HTMLParser):
        handle_data = staticmethod(text.append)

        def handle_starttag(self, tag, attributes):
            tags.append(tag)
            links.extend(value for name, value in attributes if name.endswith(("href", "src")))

    Reader().feed((tmp_path / "report.html").read_text())
    assert (tags.count("svg"), tags.count("script")) == (5, 0)
    assert all(link.startswith("#") for link in links)
    assert "".join(text).count(hostile) == 5
