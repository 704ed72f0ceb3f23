"""Speculation never changes the output."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import TopKLogitsWarper, TopPLogitsWarper

import tiny
from paceline.specdecode import Decoding, EmbeddedEngine, embedded
from paceline.specdecode.decoding import Batch
from paceline.specdecode.lookup import LONGEST, SHORTEST, following
from paceline.specdecode.sampling import sample
from speculating import narrow, speculating, tokens_of

PROPOSERS = [*tiny.METHODS, "ngram"]


@pytest.mark.parametrize("method", PROPOSERS)
@given(
    lengths=st.lists(st.integers(1, 40), min_size=1, max_size=5),
    new_tokens=st.integers(1, 20),
    guesses=st.lists(st.integers(0, 5), min_size=1, max_size=6).filter(any),
    batch_size=st.integers(1, 4),
    stop_tokens=st.sets(st.integers(0, 3), max_size=1),
    temperature=st.sampled_from([0, 0, 2]),
)
def test_speculative_equals_plain_however_the_length_varies(
    method, lengths, new_tokens, guesses, batch_size, stop_tokens, temperature
):
    engine, prompts = speculating(method)[2], narrow(tiny.token_prompts(*lengths))
    engine.stop_tokens, counts = frozenset(stop_tokens), iter(guesses * 100)
    decoding = Decoding(new_tokens, temperature, batch_size=5, seed=0)
    plain = tokens_of(engine.generate(prompts, decoding))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(embedded.Pacer, "choose", lambda *_: next(counts))
        decoding = replace(decoding, speculative_tokens=max(guesses), batch_size=batch_size)
        assert tokens_of(engine.generate(prompts, decoding)) == plain
    for tokens in plain:
        assert stop_tokens.isdisjoint(tokens[:-1])
        assert len(tokens) == new_tokens or tokens[-1] in stop_tokens


class Lenient(Batch):
    """Wrong on purpose: every third pass keeps its first guess, whatever the target chose."""

    def _verify(self, guesses, chosen):
        for row in range(0, len(guesses), 3):
            chosen[row][:1] = guesses[row][:1] or chosen[row][:1]
        return super()._verify(guesses, chosen)


def chi_square(method, temperature=1.5, samples=2000):
    """Of three-token answers against transformers' chances, with 63 degrees of freedom."""
    model, _, engine = speculating(method)
    engine.stop_tokens, prompt = frozenset(), [0, 0, 1, 0, 2, 0, 3, 0]
    decoding = Decoding(3, temperature, 2, batch_size=500, seed=0, adaptive=False)
    counts = Counter(map(tuple, tokens_of(engine.generate([prompt] * samples, decoding))))
    answers = torch.cartesian_prod(*[torch.arange(4)] * 3)
    logits = model(torch.cat([torch.tensor(prompt).expand(64, -1), answers], 1)).logits[:, -4:-1]
    chances = (logits / temperature).softmax(-1).gather(2, answers[..., None]).prod(1)[:, 0]
    observed = torch.tensor([counts[tuple(answer)] for answer in answers.tolist()])
    return ((observed - samples * chances) ** 2 / (samples * chances)).sum()


@pytest.mark.parametrize("method", ["eagle3", "ngram"])
def test_sampling_follows_the_targets_distribution_and_a_wrong_verifier_fails(method, monkeypatch):
    assert chi_square(method) < 104  # p = 0.001
    monkeypatch.setattr(embedded, "Batch", Lenient)
    assert chi_square(method) > 104


@given(st.sampled_from([0, 1, 7, 900]), st.sampled_from([1e-6, 0.5, 0.95, 1]), st.integers(1, 4))
def test_even_draws_give_the_chances_that_transformers_warpers_leave(top_k, top_p, spread):
    torch.manual_seed(spread)
    logits, count = spread * torch.randn(1, 600), 400
    warped = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 600)(None, logits / 0.8))
    draws = [((torch.arange(count) + 0.5) / count).tolist()]
    decoding = Decoding(temperature=0.8, top_k=top_k, top_p=top_p)
    counts = sample(logits.expand(1, count, -1), draws, decoding)[0].bincount(minlength=600)
    assert (counts - count * warped.softmax(-1)[0]).abs().max() < 1.01
    assert not counts[warped[0].isinf()].any()


@pytest.mark.parametrize("method", ["eagle3", "ngram"])
def test_log_probabilities_are_transformers_before_any_temperature(method):
    model, _, engine = speculating(method)
    engine.stop_tokens = frozenset()
    decoding = Decoding(15, 2.0, 3, batch_size=2, top_k=3, logprobs=True, adaptive=False)
    for answer in engine.generate(narrow(tiny.token_prompts(20, 3, 9)), decoding):
        logits = model(answer.as_example().input_ids[None]).logits[0, -15:]
        expected = logits.log_softmax(-1)[range(15), answer.token_ids]
        assert answer.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_seed_repeats_a_sample_and_equal_prompts_get_different_ones():
    engine = EmbeddedEngine(tiny.model(), stop_tokens=(), compiled=False)
    first, again, other = (
        tokens_of(engine.generate([[1], [1]], Decoding(9, 1.0, seed=seed))) for seed in (1, 1, 2)
    )
    assert first == again != other
    assert first[0] != first[1]


@given(st.lists(st.sampled_from([0, 1, 0xD800, 262_143]), min_size=1, max_size=30))
def test_lookup_finds_what_a_plain_search_does(tokens):
    found = (
        tokens[start + size : start + size + 3]
        for size in range(LONGEST, SHORTEST - 1, -1)
        for start in range(len(tokens) - size)
        if tokens[start : start + size] == tokens[-size:]
    )
    assert following(tokens, 3) == next(found, [])
