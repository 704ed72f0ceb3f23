"""The collator, and the sampler whose canvases it must match."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tiny_diffusion as tiny
from paceline.diffusion import CanvasCollator, Settings, canvas_spans, sample
from paceline.diffusion.attention import joint_mask
from paceline.seqpack import Example, InputError

COLLATE = CanvasCollator(tiny.config(), tiny.EOS)


@given(st.lists(st.booleans(), min_size=1, max_size=30), st.integers(1, 6))
def test_canvases_tile_each_answer_from_its_start(mask, length):
    example = Example(torch.arange(len(mask)), torch.tensor(mask))
    found = [(span.start, list(span)) for span in canvas_spans(example.loss_mask, length)]
    assert found == tiny.canvases_of(example, length)


def test_an_answers_tail_is_eos_and_as_noisy_as_the_samplers_first_canvas():
    collate = replace(COLLATE, settings=Settings(noise_min=1, noise_max=1))
    batch = collate([tiny.example(4, 2)] * 100, step=0)
    assert (batch.x0[:, 2:] == tiny.EOS).all()
    model, first = tiny.model().eval(), []
    model.model.decoder.embed_tokens.register_forward_hook(lambda _, ids, __: first.extend(ids))
    model.generation_config.max_denoising_steps = 1
    sample(model, [[1, 2, 3, 4]] * 100, stop_tokens={tiny.EOS}, max_new_tokens=2)
    for canvases in (batch.xt, *first):
        assert canvases.shape == (100, tiny.LENGTH)
        assert len(canvases[:, 2:].unique()) > 0.8 * tiny.VOCABULARY
    assert len(first) == 1


def test_noise_depends_on_the_seed_the_phase_the_step_and_the_place_in_the_batch():
    def time(seed=0, **key):
        return replace(COLLATE, seed=seed)([tiny.example(4, 8)], **{"step": 0} | key).t.item()

    times = [time(), time(seed=1), time(phase="eval"), time(step=1), time(first_index=1)]
    assert len(set(times)) == 5
    assert set(COLLATE([tiny.example(4, 8)] * 2, step=0).t.tolist()) == {times[0], times[-1]}


def test_half_of_the_examples_are_self_conditioned():
    assert 170 < COLLATE([tiny.example(2, 2)] * 400, step=0).conditioned < 230


def test_the_mask_for_megatron_shows_a_canvas_its_window_and_itself():
    collate = replace(COLLATE, settings=Settings(self_conditioning=0))
    seen = joint_mask(collate([tiny.example(2, 1), tiny.example(3, 9)], step=0), 15, 3, window=5)
    assert seen[4].nonzero()[:, 0].tolist() == [3, 4]
    assert seen[23].nonzero()[:, 0].tolist() == [3, 4, 5, *range(23, 31)]
    assert seen[38].nonzero()[:, 0].tolist() == [*range(10, 14), *range(31, 39)]


PLAIN, SHOWN = tiny.example(3, 4), tiny.with_image(tiny.example(3, 4))


@pytest.mark.parametrize(
    ("example", "cause"),
    [
        (tiny.example(5), "Example 1 has no answer"),
        (replace(SHOWN, **vars(PLAIN)), "Example 1 has 0 image placeholder tokens.* need 6"),
        (Example(SHOWN.input_ids, SHOWN.loss_mask), "6 image placeholder tokens.* need 0"),
        (replace(SHOWN, loss_mask=SHOWN.input_ids >= 0), "an image in an answer"),
    ],
)
def test_an_example_that_cannot_be_scored_is_named(example, cause):
    with pytest.raises(InputError, match=cause):
        COLLATE([PLAIN, example], step=0)


def test_sampling_is_transformers_own_cut_at_the_stop_token_and_shows_each_step():
    model, prompt, shown = tiny.model().eval(), list(range(20)), []
    model.generation_config.max_denoising_steps = 3
    torch.manual_seed(1)
    whole = model.generate(torch.tensor([prompt]), max_new_tokens=16).sequences[0, 20:].tolist()

    def answer(**options):
        torch.manual_seed(1)
        return sample(model, [prompt], max_new_tokens=13, **options)[0]

    assert answer(stop_tokens=(), watch=lambda *pair: shown.append(pair)) == whole[:13]
    assert [(len(done), len(guess)) for done, guess in shown] == [(0, 8)] * 3 + [(8, 5)] * 3
    assert shown[-1] == (whole[:8], whole[8:13])
    assert answer(stop_tokens={whole[9]}) == whole[: whole.index(whole[9]) + 1]


def test_a_short_prompt_has_the_same_logits_beside_a_long_one():
    model, logits = tiny.model().eval(), []
    model.generation_config.max_denoising_steps = 1
    model.lm_head.register_forward_hook(lambda *call: logits.append(call[2][0]))
    for prompts in ([[5, 6, 7]], [[5, 6, 7], list(range(30))]):
        torch.manual_seed(1)
        sample(model, prompts, stop_tokens=(), max_new_tokens=8)
    torch.testing.assert_close(*logits, atol=1e-4, rtol=0)
