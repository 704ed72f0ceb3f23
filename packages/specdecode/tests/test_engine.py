from collections import Counter
from dataclasses import replace
from functools import cache

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._dynamo.utils import counters

import tiny
from paceline.draft import Eagle3Objective
from paceline.quant import load_quantized, quantize, save_quantized
from paceline.seqpack import InputError, collate
from paceline.specdecode import Acceptance, Completion, Decoding, EmbeddedEngine

PROMPTS = tiny.token_prompts(1, 45, 7, 30)


def transformers_greedy(model, prompt, count):
    tokens = model.generate(torch.tensor([prompt]), max_new_tokens=count, eos_token_id=None)
    return tokens[0, len(prompt) :].tolist()


def tokens_of(completions):
    return [completion.token_ids for completion in completions]


@cache
def speculating():
    """A target over so few tokens that a random draft's guesses are often right."""
    model = tiny.model("mistral", vocab_size=4, eos_token_id=None)
    draft = tiny.draft(model, torch.tensor([0, 2, 3]))
    return model, draft, EmbeddedEngine(model, draft, compiled=False)


def narrow(prompts):
    return [[token % 4 for token in prompt] for prompt in prompts]


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_int8_greedy_tokens_equal_transformers_on_modelopts_model(tmp_path, family, compiled):
    model = tiny.model(family)
    quantize(model)
    save_quantized(model, tmp_path)
    engine = EmbeddedEngine(load_quantized(tmp_path), stop_tokens=(), compiled=compiled)
    expected = [transformers_greedy(model, prompt, 20) for prompt in PROMPTS]
    for batch_size in (1, 3):
        assert tokens_of(engine.generate(PROMPTS, Decoding(20, batch_size=batch_size))) == expected


@pytest.mark.slow
def test_one_layer_is_compiled_and_a_later_engine_reads_it_from_disk():
    EmbeddedEngine(tiny.model())
    counters.clear()
    EmbeddedEngine(tiny.model())
    assert counters["inductor"]["fxgraph_cache_hit"] == 1
    assert counters["inductor"]["fxgraph_cache_miss"] == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_kept_states_equal_transformers_and_the_model_is_left_alone(dtype):
    model = tiny.model("qwen3", dtype)
    engine = EmbeddedEngine(model, compiled=False)
    completions = engine.generate(
        tiny.token_prompts(600, 5), Decoding(6, batch_size=2, keep_states=(0, 3))
    )
    assert model.dtype == dtype
    for completion in completions:
        example = completion.as_example()
        output = model.float().model(example.input_ids[None], output_hidden_states=True)
        taps = torch.stack([output.hidden_states[0][0], output.hidden_states[3][0]], 1)
        expected = {"taps": taps, "final": output.last_hidden_state[0]}
        torch.testing.assert_close(example.features, expected, atol=2e-4, rtol=1e-4)
        assert example.input_ids[example.loss_mask].tolist() == completion.token_ids[:-1]


@given(
    lengths=st.lists(st.integers(1, 40), min_size=1, max_size=5),
    new_tokens=st.integers(1, 30),
    guesses=st.integers(1, 5),
    batch_size=st.integers(1, 4),
    stop_tokens=st.sets(st.integers(0, 3), max_size=1),
)
def test_speculative_equals_plain(lengths, new_tokens, guesses, batch_size, stop_tokens):
    engine, prompts = speculating()[2], narrow(tiny.token_prompts(*lengths))
    engine.stop_tokens = frozenset(stop_tokens)
    plain = tokens_of(engine.generate(prompts, Decoding(new_tokens)))
    assert (
        tokens_of(engine.generate(prompts, Decoding(new_tokens, 0, guesses, batch_size))) == plain
    )
    for tokens in plain:
        assert stop_tokens.isdisjoint(tokens[:-1])
        assert len(tokens) == new_tokens or tokens[-1] in stop_tokens


def test_the_engine_accepts_just_what_training_predicts():
    model, draft, engine = speculating()
    engine.stop_tokens, seen = frozenset(), Counter()
    objective = Eagle3Objective(model.model.embed_tokens.weight, draft.lm_head.weight, steps=3)
    decoding = Decoding(200, 5.0, 3, batch_size=2, seed=0, keep_states=draft.config.taps)
    for completion in engine.generate(narrow(tiny.token_prompts(9, 512, 600)), decoding):
        states, _ = objective.unroll(draft, collate([completion.as_example()]))
        right = draft.vocabulary[draft.lm_head(states).argmax(-1)] == torch.tensor(
            completion.token_ids[1:]
        )
        start = 0
        for run in completion.accepted[:-3]:
            assert run == right[:, start : start + 3].diagonal().cumprod(0).sum()
            start += run + 1
            seen[run] += 1
    assert set(seen) == {0, 1, 2, 3}


def test_sampling_with_a_draft_follows_the_targets_distribution():
    model, _, engine = speculating()
    engine.stop_tokens, prompt, samples = frozenset(), [1, 2, 0], 3000
    decoding = Decoding(3, temperature=1.5, speculative_tokens=2, batch_size=500, seed=0)
    counts = Counter(map(tuple, tokens_of(engine.generate([prompt] * samples, decoding))))

    answers = torch.cartesian_prod(*[torch.arange(4)] * 3)
    logits = model(torch.cat([torch.tensor(prompt).expand(64, -1), answers], 1)).logits[:, 2:-1]
    observed = torch.tensor([counts[tuple(answer)] for answer in answers.tolist()])

    def chi_square(temperature):
        chances = (logits / temperature).softmax(-1).gather(2, answers[..., None]).prod(1)[:, 0]
        return ((observed - samples * chances) ** 2 / (samples * chances)).sum()

    assert chi_square(1.5) < 104 < chi_square(1.2)  # p = 0.001 at 63 degrees of freedom


def test_a_seed_repeats_a_sample():
    engine, decoding = speculating()[2], Decoding(30, temperature=1.0, seed=1)
    engine.stop_tokens = frozenset()
    first, again, other = (
        tokens_of(engine.generate([[1]], d))
        for d in (decoding, decoding, replace(decoding, seed=2))
    )
    assert first == again != other


def test_an_answer_ends_at_the_context_length_and_a_longer_prompt_is_refused():
    model = tiny.model("mistral", max_position_embeddings=32)
    engine = EmbeddedEngine(model, tiny.draft(model), stop_tokens=(), compiled=False)
    [answer] = engine.generate(tiny.token_prompts(28), Decoding(10**9, speculative_tokens=5))
    assert len(answer.token_ids) == 4
    with pytest.raises(InputError, match="Prompt 2 has 32 tokens"):
        engine.generate(tiny.token_prompts(3, 32), Decoding())


def test_a_draft_for_another_target_is_refused():
    with pytest.raises(InputError, match="hidden_size is 64"):
        EmbeddedEngine(tiny.model(), tiny.draft(tiny.model(hidden_size=64)), compiled=False)


def test_acceptance_length_counts_the_targets_own_token():
    acceptance = Acceptance.of([Completion(0, [1], accepted=[0, 2, 1, 2])], speculative_tokens=2)
    assert (acceptance.rates, acceptance.length) == ([0.75, 0.5], 2.25)
