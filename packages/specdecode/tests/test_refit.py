"""New weights in a running embedded engine."""

from dataclasses import replace

import pytest
import torch

import tiny
from paceline.draft import draft_weights
from paceline.quant import compressed_weights, load_quantized, quantize, save_quantized
from paceline.seqpack import Example, InputError, collate
from paceline.specdecode import Decoding, EmbeddedEngine
from speculating import narrow, speculating, tokens_of

PROMPTS, DECODING = tiny.token_prompts(12, 5), Decoding(20, 0, 3, adaptive=False)


def shaken(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    return model


def record(engine, prompts=PROMPTS, decoding=DECODING):
    return [(c.token_ids, c.accepted) for c in engine.generate(prompts, decoding)]


@pytest.mark.parametrize("format", [None, "int8", "fp8"])
@pytest.mark.parametrize("family", ["llama", "qwen2"])  # The first has a tied head.
def test_after_a_refit_the_engine_is_one_that_started_on_those_weights(tmp_path, format, family):
    def engine_for(model, name):
        if format:
            quantize(model, format, [collate([Example(torch.arange(50), torch.arange(50) > 0)])])
            save_quantized(model, tmp_path / name)
        served = load_quantized(tmp_path / name) if format else model
        return EmbeddedEngine(served, "ngram", compiled=False)

    new = shaken(tiny.model(family))
    engine, expected = engine_for(tiny.model(family), "old"), record(engine_for(new, "new"))
    assert record(engine) != expected
    engine.refit(compressed_weights(new) if format else new.named_parameters())
    shaken(new)  # The trainer goes on.
    assert record(engine) == expected


@pytest.mark.parametrize("method", tiny.METHODS)
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_drafts_refit_changes_the_guesses_alone(method, compiled):
    (model, draft, trained), prompts = speculating(method), narrow(PROMPTS)
    other = tiny.draft(model, torch.tensor([0, 1, 2]), method, layers=2)
    engine, decoding = (
        EmbeddedEngine(model, other, compiled=compiled),
        replace(DECODING, temperature=3, seed=0),
    )
    trained.stop_tokens = frozenset()
    before = record(engine, prompts, decoding)
    engine.refit_draft(draft_weights(draft))
    assert record(engine, prompts, decoding) == record(trained, prompts, decoding) != before
    assert tokens_of(engine.generate(prompts, decoding)) == [tokens for tokens, _ in before]


def test_a_shared_head_follows_the_target_and_a_draft_cannot_write_through_it():
    model, new = tiny.model("mistral"), shaken(tiny.model("mistral"))
    draft = tiny.draft(model, torch.arange(258))
    draft.lm_head.weight.data.copy_(model.lm_head.weight)
    engine, x = EmbeddedEngine(model, draft, compiled=False), torch.randn(3, 128)
    assert engine.proposer.draft.lm_head.weight.dtype == torch.int8
    before = tokens_of(engine.generate(PROMPTS, DECODING))
    engine.refit_draft(draft_weights(shaken(tiny.draft(model, torch.arange(258)))))
    assert tokens_of(engine.generate(PROMPTS, DECODING)) == before
    engine.refit(new.named_parameters())
    torch.testing.assert_close(engine.proposer.draft.lm_head(x), new.lm_head(x), atol=0.05, rtol=0)


def test_a_drafts_own_full_head_stays_unless_the_refit_names_it():
    model, x = tiny.model("mistral"), torch.randn(3, 128)
    draft, new = (tiny.draft(model, torch.arange(258)) for _ in range(2))
    engine = EmbeddedEngine(model, draft, compiled=False)
    for own, expected in (((), draft), (["lm_head"], new)):
        engine.refit_draft(draft_weights(new), own)
        torch.testing.assert_close(engine.proposer.draft.lm_head(x), expected.lm_head(x))


def broken(weights):
    yield from weights[:5]
    raise ConnectionError


@pytest.mark.parametrize("part", ["refit", "refit_draft"])
@pytest.mark.parametrize(
    ("spoil", "error"),
    [
        (broken, ConnectionError),
        (lambda weights: weights[:3] + weights[4:], InputError),
        (lambda weights: [(name, x[:1]) for name, x in weights], InputError),
    ],
)
def test_a_refit_that_fails_leaves_the_old_weights_answering(part, spoil, error):
    model = tiny.model("mistral")
    engine = EmbeddedEngine(model, tiny.draft(model), compiled=False)
    before, new = record(engine), shaken(model)  # The trainer has stepped.
    weights = new.named_parameters() if part == "refit" else draft_weights(tiny.draft(new))
    with pytest.raises(error):
        getattr(engine, part)(spoil(list(weights)))
    assert record(engine) == before
