"""Megatron Bridge's names, without Megatron: known answers, seeds, batches and errors."""

import hashlib
import itertools
import logging
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tiny_diffusion as tiny
from paceline import diffusion
from paceline.diffusion import step_loss

LOGITS = torch.tensor([[[2.0, 0, 0, 0], [0, 1, 0, 0]]])
REST = torch.tensor([[0, 2]]), torch.tensor([[0, 1]]), torch.tensor([0.75]), torch.ones(1, 2)
KEYS = ("input_ids", "attention_mask", "canvas_ids", "canvas_mask")


def loss(logits=LOGITS, *extra, variant="base-sft", **options):
    output = logits, *REST, *extra
    return diffusion.diffusion_loss_function(output, variant=variant, vocab_size=4, **options)


@pytest.mark.parametrize(
    ("variant", "clip", "answer"),
    [
        ("base-sft", None, 1.042211),
        ("reweighted-ce", None, 4.168843),
        ("reweighted-ce", 2, 2.084421),
        ("loo-ce", None, 1.197505),
        ("reweighted-loo-ce", None, 4.790019),
        ("loo-reweighted-ce", None, 4.790019),
    ],
)
def test_the_known_answers_hold_whatever_pads_the_logits(variant, clip, answer):
    for logits in (LOGITS, torch.cat([LOGITS, LOGITS + 9], 2)):
        total, count, metrics = loss(logits, variant=variant, diffusion_weight_clip=clip)
        assert (total.item(), count.item()) == (pytest.approx(answer, abs=2e-6), 1)
        assert {name: x.tolist() for name, x in metrics.items()} == {"lm loss": [total.item(), 1]}


def test_the_encoders_loss_is_weighted_and_reported_apart():
    _, _, metrics = loss(LOGITS, torch.tensor(3.0), decoder_loss_weight=2, encoder_loss_weight=0.5)
    expected = {"lm loss": 2 * 1.042211 + 1.5, "diffusion loss": 1.042211, "encoder loss": 3}
    assert {name: x[0].item() for name, x in metrics.items()} == pytest.approx(expected)


@pytest.mark.parametrize(("value", "name"), [(torch.nan, "NaN"), (torch.inf, "Inf")])
def test_a_loss_that_is_not_finite_is_fatal_unless_unchecked(value, name):
    with pytest.raises(diffusion.NonFiniteLoss, match=name):
        loss(LOGITS, torch.tensor(value))
    assert not loss(LOGITS, torch.tensor(value), check_for_nan_in_loss=False)[0].isfinite()


def test_a_spike_after_a_hundred_losses_is_reported_and_not_fatal(caplog, monkeypatch):
    monkeypatch.setattr(step_loss, "_spikes", step_loss.SpikeWatch())
    with caplog.at_level(logging.WARNING):
        for scale in [0.1] * 99 + [2, 19, 21, 1]:
            loss(decoder_loss_weight=scale, check_for_spiky_loss=True)
    assert [message[:17] for message in caplog.messages] == ["Loss spike: 21.89"]


@given(st.integers(0, 2**32), st.lists(st.floats(0, 1, width=32), min_size=2, max_size=2))
def test_corruption_has_the_rate_t_and_spares_what_is_masked(seed, span):
    x0, mask = torch.full((2, 8000), -1), torch.arange(8000).expand(2, -1) < 6000
    options = {"noise_min": min(span), "noise_max": max(span), "vocab_size": 7}
    xt, t = diffusion.corrupt_canvas(x0, mask, generator=torch.manual_seed(seed), **options)
    assert min(span) <= t.min() <= t.max() <= max(span)
    assert (xt[:, 6000:] == -1).all()
    assert xt.max() < 7
    torch.testing.assert_close((xt[:, :6000] >= 0).float().mean(1), t, atol=0.03, rtol=0)


@pytest.mark.parametrize("span", [(0.6, 0.5), (-0.1, 0.5), (0.5, 1.1), (torch.nan, 1)])
def test_a_noise_range_out_of_order_is_named(span):
    with pytest.raises(ValueError, match=f"noise_min is {span[0]} and noise_max is {span[1]}"):
        diffusion.corrupt_canvas(*REST[:2], vocab_size=4, noise_min=span[0], noise_max=span[1])


def test_an_unknown_variant_is_named():
    with pytest.raises(ValueError, match=r"'elbo'.*base-sft"):
        loss(variant="elbo")


def test_seeds_differ_where_bridges_sum_collides_and_are_the_same_in_every_process():
    def seed(*key):
        names = ("seed", "mode", "step", "microbatch", "dp_rank")
        return diffusion.noise_seed(**dict(zip(names, key, strict=True)))

    # There, 101 steps weigh as much as 10,007 microbatches, and 101 ranks as 7,919 of them.
    numbers = (0, 1, 11, 101, 7919, 10_007)
    keys = list(itertools.product(numbers, ("train", "eval"), numbers, numbers, numbers))
    seeds = {seed(*key) for key in keys}
    assert len(seeds) == len(keys)
    assert 0 <= min(seeds) < 2**62 < max(seeds) < 2**63
    assert seed(1, "eval", 2, 3, 4) == int(hashlib.sha256(b"eval 1 2 3 4").hexdigest(), 16) >> 193


def test_each_phase_counts_its_own_microbatches_from_each_new_step():
    calls = [("train", 900), ("train", 900), ("eval", 900), ("train", 900), ("train", 901)]
    assert [diffusion.next_microbatch_index(*call) for call in calls] == [0, 1, 0, 2, 0]
    with pytest.raises(ValueError, match="'test'"):
        diffusion.next_microbatch_index("test", 0)


def batch(**more):
    return {key: torch.ones(4, 64, dtype=torch.long) for key in KEYS} | more


@pytest.mark.parametrize("key", [*KEYS, "diffusion_t", "image_position_ids"])
def test_a_missing_key_is_named(key):
    whole = batch(noisy_canvas_ids=1, diffusion_t=1, pixel_values=1, image_position_ids=1)
    assert diffusion.get_batch_from_iterator(iter([whole | {"other": 1}])).keys() == whole.keys()
    del whole[key]
    with pytest.raises(KeyError, match=f"missing {key}"):
        diffusion.get_batch_from_iterator(iter([whole]))


def test_a_pipeline_is_refused():
    with pytest.raises(NotImplementedError, match="pipeline_model_parallel_size"):
        diffusion.get_batch_from_iterator(iter([batch()]), is_last_pp_stage=False)


def noise(step, mode="train", **more):
    """The xt and t that `forward_step` gives a model."""
    model = torch.nn.Linear(1, 1).train(mode == "train")
    model.config, model.forward = tiny.config(), Mock()
    state = Mock(straggler_timer=nullcontext(), train_state=SimpleNamespace(step=step))
    state.cfg.rng.seed = 3
    (_, _, xt, t, *_), _ = diffusion.forward_step(state, iter([batch(**more)]), model)
    return xt.tolist(), t.tolist()


def test_evaluating_never_shifts_the_noise_of_training():
    straight = [noise(1), noise(1), noise(2)]
    evaluated = noise(1, "eval")
    assert [noise(1), (noise(1, "eval"), noise(1))[1], noise(2)] == straight
    assert len({str(x) for x in [*straight, evaluated]}) == 4


def test_a_given_time_sets_the_rate():
    xt, t = noise(0, diffusion_t=torch.tensor([0, 0, 1, 1]))
    assert (t, [row.count(1) > 60 for row in xt]) == ([0, 0, 1, 1], [True, True, False, False])


def test_an_image_without_its_placeholders_is_named():
    pixels, places = tiny.with_image(tiny.example(2, 2)).images
    with pytest.raises(ValueError, match="0 image placeholder tokens, but its images need 6"):
        noise(0, pixel_values=pixels, image_position_ids=places)
