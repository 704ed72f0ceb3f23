"""The CUDA paths, against the CPU's."""

import copy

import pytest
import torch

import tiny_diffusion as tiny
from paceline.diffusion import corrupt_canvas, diffusion_objective, get_batch_from_iterator, sample

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"),
]


def step(model, examples, mixed=False):
    batch = tiny.collator(model, variant="loo-ce")(examples, model.device, step=0)
    with torch.autocast("cuda", torch.bfloat16, enabled=mixed):
        loss, count, _ = diffusion_objective(model, batch)
    return loss / count, tiny.gradients(model, loss / count)


@pytest.mark.parametrize("images", [False, True])
@pytest.mark.parametrize("mixed", [False, True])
def test_a_step_has_the_cpus_loss_and_gradient(mixed, images):
    model = tiny.model(top_k_experts=4)  # Rounding would otherwise change the chosen experts.
    examples = tiny.examples() + [tiny.with_image(tiny.example(5, 9))] * images
    on_gpu = copy.deepcopy(model).cuda()
    on_gpu.activation_checkpointing_enable()
    (loss, gradients), (expected, exact) = step(on_gpu, examples, mixed), step(model, examples)
    assert loss.item() == pytest.approx(expected.item(), rel=2e-2 if mixed else 1e-4)
    tiny.assert_same_gradients(gradients, exact, 0.2 if mixed else 2e-3)


def test_a_step_never_waits_for_the_gpu():
    model = tiny.model().cuda()
    step(model, tiny.examples(), mixed=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss, _ = step(model, tiny.examples(), mixed=True)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


def test_bridges_batch_is_moved_and_corrupted_there():
    keys = ("input_ids", "attention_mask", "canvas_ids", "canvas_mask")
    batch = get_batch_from_iterator(iter([dict.fromkeys(keys, torch.ones(2, 4096).long())]))
    generator = torch.Generator("cuda").manual_seed(0)
    xt, t = corrupt_canvas(batch[keys[2]], batch[keys[3]], vocab_size=10**6, generator=generator)
    assert xt.is_cuda
    torch.testing.assert_close((xt != 1).float().mean(1), t, atol=0.04, rtol=0)


def test_the_sampler_fills_two_canvases():
    model = tiny.model().to("cuda", torch.bfloat16).eval()
    answers = sample(model, [[5, 6, 7], [8]], stop_tokens=(), max_new_tokens=12)
    assert list(map(len, answers)) == [12, 12]
