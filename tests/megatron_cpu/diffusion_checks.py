"""`paceline.diffusion` against Megatron Bridge's own step and model. Two ranks run each test."""

import os
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import MagicMock, Mock

import no_gpu
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import distributed

import tiny_diffusion as tiny
from paceline import diffusion

no_gpu.install()
# The experts' dispatcher copies its counts on a stream of its own.
torch.cuda.Stream = torch.cuda.stream = torch.cuda.current_stream = MagicMock()
# In a backward pass, nothing turns device 0 into the CPU.
torch.cuda.current_device = lambda: "cpu" if torch._C._current_graph_task_id() >= 0 else 0

from megatron.core.extensions import transformer_engine  # noqa: E402
from megatron.core.transformer.moe import token_dispatcher  # noqa: E402


class MaskedAttention(torch.nn.Module):
    """Transformer Engine's, for an arbitrary mask. Tensors are `[tokens, batch, heads, size]`."""

    def __init__(self, config, **_):
        super().__init__()
        self.scale = config.softmax_scale

    def forward(self, q, k, v, blocked, *_, **__):
        q, k, v = (x.permute(1, 2, 0, 3) for x in (q, k, v))
        out = F.scaled_dot_product_attention(q, k, v, ~blocked, scale=self.scale, enable_gqa=True)
        return out.permute(2, 0, 1, 3).flatten(2)


transformer_engine.TEDotProductAttention = MaskedAttention
token_dispatcher.maybe_move_tensor_to_cpu = lambda x, as_numpy=False, **_: (
    x.numpy() if as_numpy and x is not None else x
)

from megatron.bridge.models.diffusion_gemma import DiffusionGemmaBridge  # noqa: E402
from megatron.bridge.models.diffusion_gemma import diffusion_gemma_step as bridge  # noqa: E402
from megatron.bridge.models.gemma.modeling_gemma4 import gemma4_block_spec  # noqa: E402
from megatron.core import parallel_state  # noqa: E402

from paceline.diffusion.megatron import CanvasModel  # noqa: E402
from paceline.train.megatron import MegatronTrainer  # noqa: E402

RANK = int(os.environ["RANK"])
VARIANTS = ["base-sft", "reweighted-ce", "loo-ce", "reweighted-loo-ce", "loo-reweighted-ce"]
TENSOR, EXPERT = {"tensor_model_parallel_size": 2}, {"expert_model_parallel_size": 2}
RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform"}
RECOMPUTE["recompute_num_layers"] = 1


@pytest.fixture(scope="module", autouse=True)
def _group():
    distributed.init_process_group("gloo", os.environ["STORE"], rank=RANK, world_size=2)
    yield
    distributed.destroy_process_group()


def megatron_model(**changes):
    parallel_state.destroy_model_parallel()
    provider = DiffusionGemmaBridge().provider_bridge(SimpleNamespace(config=tiny.config()))
    fusions = [name for name in vars(provider) if name.endswith("_fusion")]
    off = [*fusions, "bf16", "moe_grouped_gemm", "persist_layer_norm"]
    vars(provider).update(dict.fromkeys(off, False), params_dtype=torch.float32, **changes)
    provider.transformer_layer_spec = lambda config: gemma4_block_spec(config, False)
    provider.calculate_per_token_loss, provider.init_method_std = True, 0.05
    provider.finalize()
    torch.manual_seed(0)
    [model] = provider.provide_distributed_model(
        wrap_with_ddp=False, use_cpu_initialization=True, mixed_precision_wrapper=None
    )
    for name, parameter in model.named_parameters():
        if "q_layernorm" in name:  # Attention has no scale of its own, and would pick single keys.
            parameter.data *= 0.2
    return CanvasModel.of(model).train()


def state(step=0):
    checks = SimpleNamespace(check_for_nan_in_loss=False, check_for_spiky_loss=False)
    return SimpleNamespace(
        timers=Mock(),
        straggler_timer=nullcontext(),
        train_state=SimpleNamespace(step=step),
        cfg=SimpleNamespace(rng=SimpleNamespace(seed=7), rerun_state_machine=checks),
    )


def bridge_batch(example, start, answer, **overrides):
    prompt = example.input_ids[None, :start]
    x0 = torch.tensor([answer + [tiny.EOS] * (tiny.LENGTH - len(answer))])
    batch = {"input_ids": prompt, "attention_mask": torch.ones_like(prompt), "canvas_ids": x0}
    if isinstance(example, diffusion.ImageExample):
        batch["pixel_values"], batch["image_position_ids"] = example.images
        batch["mm_token_type_ids"] = (prompt == tiny.IMAGE).long()
    return batch | {"canvas_mask": torch.ones_like(x0)} | overrides


def loss_of(step, model, batch):
    output, loss_function = step(state(), iter([batch]), model)
    return loss_function(output)


def from_both_ranks(x):
    distributed.all_gather(both := [torch.empty_like(x) for _ in range(2)], x)
    return both


@given(st.integers(0, 2**63 - 1), st.lists(st.floats(0, 1), min_size=2, max_size=2).map(sorted))
def test_corruption_is_bridges_bit_for_bit(seed, span):
    x0, mask = torch.randint(50, (3, 16)), torch.rand(3, 16) < 0.8
    options = {"vocab_size": 50, "noise_min": span[0], "noise_max": span[1]}
    ours, theirs = (
        side.corrupt_canvas(x0, mask, generator=torch.Generator().manual_seed(seed), **options)
        for side in (diffusion, bridge)
    )
    assert all(map(torch.equal, ours, theirs))


@given(st.sampled_from(VARIANTS), st.none() | st.floats(1, 5), st.booleans(), st.floats(0, 1))
def test_the_loss_its_metrics_and_its_gradient_are_bridges(variant, clip, with_encoder, time):
    logits, encoder = torch.randn(3, 5, 12, requires_grad=True), torch.rand((), requires_grad=True)
    x0, xt = torch.randint(9, (2, 3, 5))
    mask = torch.arange(5) < torch.tensor([[5], [2], [0]])
    output = logits, x0, xt, torch.tensor([time, 0.3, 0.9]), mask, *[encoder] * with_encoder
    options = {"variant": variant, "vocab_size": 9, "diffusion_weight_clip": clip}
    options |= {"decoder_loss_weight": 0.7, "encoder_loss_weight": 0.4}
    ours, theirs = (
        side.diffusion_loss_function(output, check_for_nan_in_loss=False, **options)
        for side in (diffusion, bridge)
    )
    torch.testing.assert_close(ours, theirs)
    inputs = [logits, encoder][: 1 + with_encoder]
    torch.testing.assert_close(*(torch.autograd.grad(side[0], inputs) for side in (ours, theirs)))


@pytest.mark.parametrize("overriding", [False, True])
def test_forward_step_has_bridges_loss_and_gradient(overriding, monkeypatch):
    model = megatron_model(diffusion_loss_variant="loo-ce", diffusion_self_conditioning_prob=0.5)
    example = tiny.with_image(tiny.example(15, 8))
    one = bridge_batch(example, len(example) - 8, [3, 4, 5, 6, 7])
    batch = {key: torch.cat([x] * 4) for key, x in one.items()}
    batch["attention_mask"][1, :1] = batch["canvas_mask"][2, 6:] = 0
    if overriding:
        batch["diffusion_t"], batch["noisy_canvas_ids"] = torch.rand(4), torch.randint(99, (4, 8))
        batch["self_conditioning_mask"] = torch.tensor([True, False, False, True])
    for name in (f"{bridge.__name__}._noise_generator", "paceline.diffusion.step._generator"):
        monkeypatch.setattr(name, lambda *_: torch.Generator().manual_seed(1))
    ours, theirs = (loss_of(side.forward_step, model, batch) for side in (diffusion, bridge))
    torch.testing.assert_close(ours, theirs)
    tiny.assert_same_gradients(*(tiny.gradients(model, side[0]) for side in (ours, theirs)))


@pytest.mark.parametrize(("layout", "same"), [(TENSOR, True), ({}, False)], ids=["tensor", "data"])
def test_tensor_parallel_peers_draw_the_same_noise_and_data_parallel_ranks_not(layout, same):
    model, batch = megatron_model(**layout), bridge_batch(tiny.example(6, 8), 6, [1] * 8)
    torch.manual_seed(RANK)
    (_, _, xt, t, *_), _ = diffusion.forward_step(state(step=5 + same), iter([batch]), model)
    assert [torch.equal(*from_both_ranks(x)) for x in (xt, t)] == [same, same]


@pytest.mark.parametrize("layout", [{}, RECOMPUTE, TENSOR], ids=["plain", "recompute", "tensor"])
def test_one_pass_has_the_loss_and_gradient_of_bridges_step_on_each_canvas(layout):
    model = megatron_model(diffusion_loss_variant="reweighted-loo-ce", **layout)
    # Whole canvases, since Bridge has one mask for both losses and Paceline scores the filling.
    examples = [
        tiny.with_image(tiny.example(5, 16)),
        tiny.example(15, 24),
        tiny.example(3, 8, 4, 8),
    ]
    collate = diffusion.CanvasCollator(tiny.config(), tiny.EOS, diffusion.Settings(VARIANTS[3]))
    batch, losses = collate(examples, step=0), []
    assert 0 < batch.conditioned < len(batch.xt)
    for index, example in enumerate(examples):
        noise = collate([example], step=0, first_index=index)
        for place, canvas in enumerate(tiny.canvases_of(example, tiny.LENGTH)):
            overrides = {"diffusion_t": noise.t[[place]], "noisy_canvas_ids": noise.xt[[place]]}
            overrides["self_conditioning_mask"] = torch.tensor([noise.conditioned > 0])
            alone = bridge_batch(example, *canvas, **overrides)
            losses.append(loss_of(bridge.forward_step, model, alone)[0])
    loss, count, _ = diffusion.diffusion_objective(model, batch)
    ours, theirs = loss / count, torch.stack(losses).mean()
    torch.testing.assert_close(ours, theirs)
    tiny.assert_same_gradients(tiny.gradients(model, ours), tiny.gradients(model, theirs))


def test_expert_parallel_ranks_make_as_many_passes_whoever_is_self_conditioned():
    model, passes = megatron_model(**EXPERT), []
    model.language_model.decoder.register_forward_hook(lambda *_: passes.append(1))
    collate = diffusion.CanvasCollator(tiny.config(), tiny.EOS)
    batches = (collate([tiny.example(5, 16)], step=step) for step in range(20))
    batch = next(batch for batch in batches if bool(batch.conditioned) == bool(RANK))
    diffusion.diffusion_objective(model, batch).sum_loss.backward()
    assert len(passes) == 2


def test_the_objective_trains_in_megatrons_schedule():
    trainer = MegatronTrainer(megatron_model(), 3e-3)
    batch = diffusion.CanvasCollator(tiny.config(), tiny.EOS)(tiny.examples(), step=0)
    losses = [trainer.step(diffusion.diffusion_objective, [batch])["loss"] for _ in range(4)]
    assert losses[-1] < losses[0] - 1
