"""Distillation and quantization-aware training."""

import pytest
import torch
import torch.nn.functional as F

import quantized
from paceline import quant
from paceline.quant import FORMATS
from paceline.quant.weights import levels_and_scales
from paceline.seqpack import Example, collate


def trainable(format, family="llama", full=False, **options):
    model = quantized.model(format, family, **options)
    if not full:
        quant.train_scales(model)
        quant.train_deltas(model, 4)
    objective = quant.Distillation(model, full)
    if full:
        quant.train_all_weights(model)
    return model, objective, [p for p in model.parameters() if p.requires_grad]


@pytest.mark.parametrize("full", [False, True])
def test_the_teacher_stays_the_original_while_the_student_moves(full):
    (model, objective, trained), batch = trainable("int4", full=full), quantized.batch(30)
    with torch.no_grad():
        for parameter in trained:
            parameter += 0.02 * torch.randn_like(parameter)
    log_p, log_q = (
        m(batch.input_ids[None]).logits[0, 2:-1].log_softmax(-1)
        for m in (quantized.original(), model)
    )
    expected = F.kl_div(log_q, log_p, log_target=True, reduction="sum")
    result = objective(model, batch)
    torch.testing.assert_close(result.sum_loss, expected, rtol=1e-4, atol=0)
    gradients = (torch.autograd.grad(loss, trained) for loss in (result.sum_loss, expected))
    for ours, theirs in zip(*gradients, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)


def test_gradients_inside_a_quantizer_are_the_straight_through_ones():
    layer = quantized.trained("int4").model.layers[0].mlp.up_proj
    own, upstream = layer.weight_quantizer.requires_grad_(), torch.randn_like(layer.weight)
    levels, scales = levels_and_scales(layer.weight, own)
    weight = (levels * scales * (own._gain - own._gain.detach()).exp()).flatten(1)
    plain = weight + own._left @ own._right
    ours, theirs = (
        torch.autograd.grad(w, list(own.parameters()), upstream) for w in (own(layer.weight), plain)
    )
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("family", ["mistral", "qwen3_moe"])
def test_packed_equals_unpacked(family):
    (model, objective, trained), batch = trainable("int4", family), quantized.batch()
    rows = batch.input_ids.split(batch.lengths)
    alone = (collate([Example(ids, torch.arange(len(ids)) >= 3)]) for ids in rows)
    losses = objective(model, batch).sum_loss, sum(objective(model, b).sum_loss for b in alone)
    torch.testing.assert_close(*losses, rtol=1e-4, atol=0)
    gradients = (torch.autograd.grad(loss, trained) for loss in losses)
    torch.testing.assert_close(*gradients, rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize("format", FORMATS)
def test_distillation_lowers_the_kl(format):
    (model, objective, _), batch = trainable(format, kv_cache=True), quantized.batch()
    optimizer, losses = quant.optimizer_for(model, 1e-3), []
    for _ in range(12):
        (loss := objective(model, batch).sum_loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert min(losses[6:]) < losses[0]


@pytest.mark.parametrize("format", ["int4", "nvfp4"])
def test_a_step_holds_no_second_copy_of_a_weight(format):
    model, objective, _ = trainable(format)
    assert {value.ndim for _, value in objective.reference.values} == {1}
    made = []
    layer = model.model.layers[1].mlp.up_proj
    layer.weight_quantizer.register_forward_hook(
        lambda _, x, y: made.append(
            torch.multiprocessing.reductions.StorageWeakRef(y.untyped_storage())
        )
    )
    loss = objective(model, quantized.batch()).sum_loss
    assert made[-1].expired()
    assert loss.requires_grad


@pytest.mark.parametrize("format", ["int8", "int4"])
def test_the_step_stays_on_the_device(format):
    model, _, _ = trainable(format)
    model.to("meta")
    quant.Distillation(model)(model, quantized.batch(device="meta")).sum_loss.backward()
    assert all(p.grad.is_meta for p in model.parameters() if p.requires_grad)


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
def test_on_cuda_fitting_and_a_step_are_the_cpus_within_rounding(format):
    losses = []
    for device in ("cpu", "cuda"):
        model = quantized.original().to(device)
        quant.quantize(model, quant.Scheme(format, True), [quantized.batch(device=device)])
        quant.fit(model, quantized.batch(*[200] * 10, device=device))
        quant.train_scales(model)
        with torch.autocast("cuda", torch.bfloat16):
            loss = quant.Distillation(model)(model, quantized.batch(900, seed=3, device=device))
        loss.sum_loss.backward()
        losses.append(float(loss.sum_loss / loss.count))
    assert losses[1] == pytest.approx(losses[0], rel=0.3, abs=1e-3)
