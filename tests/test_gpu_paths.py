"""The GPU's code. On `meta` tensors, mixing devices or reading a value back raises."""

import pytest
import torch

import tiny
from paceline.draft import Eagle3Objective
from paceline.pipelines import SftRecipe, optimize, train
from paceline.quant import load_quantized, quantize, save_quantized
from paceline.seqpack import Example, attention, collate, sft_objective, to_thd
from paceline.specdecode import Decoding, EmbeddedEngine
from paceline.specdecode.cache import Span, cache_shape
from paceline.specdecode.kernels import portable_attention

META = torch.device("meta")


@pytest.fixture(params=tiny.FAMILIES)
def target(request, tmp_path):
    model = tiny.model(request.param, torch.bfloat16)
    quantize(model)
    save_quantized(model, tmp_path)
    return load_quantized(tmp_path)


def test_verifying_and_drafting_stay_on_the_device(target):
    engine = EmbeddedEngine(target, tiny.draft(target), device=META, compiled=False)
    caches = torch.zeros(cache_shape(target.config, 3, 40), device=META, dtype=torch.bfloat16)
    tokens, span = (
        torch.zeros(2, 4, dtype=torch.long, device=META),
        Span.at([(0, 5), (2, 9)], 4, META),
    )
    result = engine.target(tokens, span, caches, engine.proposer.config.taps)
    guesses = engine.proposer.propose(result.taps, tokens, span, caches[0], tokens[:, 0], 3)
    logits = engine.target.head(result.final)
    assert (logits.shape, logits.dtype, guesses.shape) == ((2, 4, 258), torch.bfloat16, (2, 3))
    x = result.final.new_empty(8, 2, caches.shape[-1])
    assert portable_attention.attention(x, x, x, caches[0], span.places, 1.0, 8).is_meta


def test_the_drafts_forward_and_backward_stay_on_the_device():
    draft = tiny.draft(tiny.model()).to(META)
    features = {"taps": torch.zeros(6, 3, 128), "final": torch.zeros(6, 128)}
    batch = collate([Example(torch.arange(6), torch.arange(6) > 2, features)] * 2, META)
    objective = Eagle3Objective(torch.empty(258, 128, device=META), draft.lm_head.weight)
    objective(draft, batch).sum_loss.backward()
    assert all(p.grad.is_meta for p in draft.parameters() if p.requires_grad)


def chats():
    prefix = torch.arange(30)
    rows = [torch.cat([prefix, torch.tensor(ids)]) for ids in tiny.token_prompts(1, 150, 40)]
    return [Example(ids, torch.arange(len(ids)) >= 30) for ids in rows]


@pytest.mark.parametrize("flash", [False, True])
def test_the_sft_step_and_megatrons_form_stay_on_the_device(flash, monkeypatch):
    monkeypatch.setattr(attention, "_has_flash_kernel", lambda q, v: flash)
    model, batch = tiny.model("qwen3", torch.bfloat16).to(META), collate(chats(), META)
    result = sft_objective(model.requires_grad_(), batch)
    result.sum_loss.backward()
    assert result.count.is_meta
    assert all(p.grad.is_meta for p in model.parameters())
    assert to_thd(batch, 2, 1).labels.is_meta


@pytest.mark.gpu
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_on_cuda_the_sft_step_is_the_cpus_within_rounding_and_never_waits(family):
    model = tiny.model(family).requires_grad_()
    expected = sft_objective(model, collate(chats())).sum_loss
    theirs = torch.autograd.grad(expected, list(model.parameters()))
    batch, model = collate(chats(), "cuda"), model.cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.autocast("cuda", torch.bfloat16):
            loss = sft_objective(model, batch).sum_loss
        ours = torch.autograd.grad(loss, list(model.parameters()))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(loss.cpu(), expected, rtol=0.01, atol=0)
    flat = [torch.cat([g.flatten().cpu() for g in gradients]) for gradients in (ours, theirs)]
    assert torch.cosine_similarity(*flat, dim=0) > 0.99


@pytest.mark.gpu
@pytest.mark.parametrize("lora", [None, {"rank": 8}])
def test_on_cuda_a_recipe_trains_and_resumes(tmp_path, lora):
    data = tmp_path / "text.txt"
    data.write_text("\n".join(tiny.questions(100)))
    settings = {"model": str(tiny.save(tmp_path / "model")), "data": str(data), "lora": lora}
    first, second = (
        train(SftRecipe(**settings, steps=steps, learning_rate=2e-3), tmp_path / "out")
        for steps in (2, 20)
    )
    assert second.resumed_from == 2
    assert second.eval_loss < first.eval_loss - 0.5


@pytest.mark.gpu
@pytest.mark.parametrize("guesses", [0, 3])
def test_on_cuda_each_token_is_the_float32_models_best_within_rounding(target, guesses):
    engine = EmbeddedEngine(target, tiny.draft(target), device="cuda")
    for answer in engine.generate(tiny.token_prompts(1, 70, 9), Decoding(30, 0, guesses, 2)):
        tokens = torch.tensor([answer.prompt_ids + answer.token_ids[:-1]])
        logits = target.float()(tokens).logits[0, len(answer.prompt_ids) - 1 :]
        chosen = logits.gather(1, torch.tensor(answer.token_ids)[:, None])
        assert (logits.amax(1, keepdim=True) - chosen).max() < 0.25


@pytest.mark.gpu
def test_on_cuda_the_main_job_trains_a_draft_that_is_accepted(tmp_path):
    model = tiny.save(tmp_path / "model", "qwen3", dtype=torch.bfloat16)
    data = tiny.write_questions(tmp_path / "prompts.jsonl", 100)
    measured = optimize(model, tmp_path / "out", data=data, budget=180).measurement
    assert measured.device == torch.cuda.get_device_name()
    assert measured.kl < 0.02
    assert measured.speculation[-1].acceptance_length > 1.1
