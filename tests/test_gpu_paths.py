"""The GPU's code. On `meta` tensors, mixing devices or reading a value back raises."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch._dynamo.utils import counters

import tiny
from paceline.draft import compiling, objective_for, with_states
from paceline.pipelines import SftRecipe, optimize, train
from paceline.quant import load_quantized, quantize, save_quantized
from paceline.seqpack import Example, attention, collate, sft_objective, to_thd
from paceline.specdecode import Decoding, EmbeddedEngine
from paceline.specdecode.cache import Span, cache_shapes
from paceline.specdecode.kernels import portable_attention

META = torch.device("meta")


@pytest.fixture(params=tiny.FAMILIES)
def target(request, tmp_path):
    model = tiny.model(request.param, torch.bfloat16)
    quantize(model)
    save_quantized(model, tmp_path)
    return load_quantized(tmp_path)


@pytest.mark.parametrize("method", tiny.METHODS)
def test_verifying_and_drafting_stay_on_the_device(target, method):
    engine = EmbeddedEngine(target, tiny.draft(target, None, method), device=META, compiled=False)
    caches, draft_caches = (
        [torch.zeros(shape, device=META, dtype=torch.bfloat16) for shape in cache_shapes(c, 3, 40)]
        for c in (target.config, engine.proposer.config.layer)
    )
    tokens = torch.zeros(2, 4, dtype=torch.long, device=META)
    span = Span.at([(0, 5), (2, 9)], 4, META)
    result = engine.target(tokens, span, caches, engine.proposer.config.taps)
    guesses = engine.proposer.guess(result.taps.flatten(0, 1), tokens, span, draft_caches, 3)
    logits = engine.target.head(result.final)
    assert (logits.shape, logits.dtype, guesses.shape) == ((2, 4, 258), torch.bfloat16, (2, 3))
    x = result.final.new_empty(8, 2, caches[0].shape[-1])
    portable_attention.store(x, x, caches[0], span.places)
    assert portable_attention.attend(x, caches[0], span.places, 1.0, 8, False).is_meta


def draft_step(method, device="cpu", family="mistral", copies=1):
    target = tiny.model(family, num_attention_heads=8, head_dim=32)
    draft = tiny.draft(target, None, method, layers=2).to(device)
    objective = objective_for(draft, target, loss="acceptance")
    batch = with_states(target.to(device), collate(chats() * copies, device), draft.config.taps)

    def loss():
        torch.manual_seed(0)
        return objective(draft, batch).sum_loss

    return loss, [p for p in draft.parameters() if p.requires_grad]


@pytest.mark.parametrize("method", tiny.METHODS)
def test_the_drafts_forward_and_backward_stay_on_the_device(method):
    target = tiny.model("mistral")
    draft = tiny.draft(target, None, method)
    objective = objective_for(draft, target, loss="l1")
    teacher = replace(objective.teacher, weight=objective.teacher.weight.to(META))
    objective = replace(objective, embedding=objective.embedding.to(META), teacher=teacher)
    batch = with_states(target.to(META), collate(chats(), META), draft.config.taps)
    objective(draft.to(META), batch).sum_loss.backward()
    assert all(p.grad.is_meta for p in draft.parameters() if p.requires_grad)


@pytest.mark.slow
@pytest.mark.parametrize("method", tiny.METHODS)
def test_the_gpus_step_traces_whole_and_flex_attention_gives_the_same_loss(method, monkeypatch):
    """On a CPU, FlexAttention has only a forward pass."""
    loss, trained = draft_step(method)
    expected = loss().detach()
    for parameter in trained:
        parameter.requires_grad_(False)
    monkeypatch.setattr(compiling, "on_gpu", lambda x: True)
    monkeypatch.setattr(
        torch, "compile", partial(torch.compile, backend="aot_eager", fullgraph=True)
    )
    torch.compiler.reset()
    counters.clear()
    torch.testing.assert_close(loss(), expected, rtol=1e-5, atol=0)
    assert counters["stats"]["unique_graphs"] >= 5


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize("method", tiny.METHODS)
@pytest.mark.parametrize("copies", [1, 3])
def test_on_cuda_a_drafts_step_is_the_cpus_within_rounding_and_never_waits(method, family, copies):
    torch.compiler.reset()
    loss, trained = draft_step(method, "cpu", family, copies)
    theirs = torch.autograd.grad(expected := loss(), trained)
    loss, trained = draft_step(method, "cuda", family, copies)
    for mode in ("default", "error"):  # Compiling may wait.
        torch.cuda.set_sync_debug_mode(mode)
        try:
            with torch.autocast("cuda", torch.bfloat16):
                value = loss()
            ours = torch.autograd.grad(value, trained)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(value.cpu(), expected, rtol=0.02, atol=0)
    flat = [torch.cat([g.flatten().cpu() for g in gradients]) for gradients in (ours, theirs)]
    assert torch.cosine_similarity(*flat, dim=0) > 0.98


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
@pytest.mark.parametrize(("method", "guesses"), [("eagle3", 0), ("eagle3", 3), ("dspark", 3)])
def test_on_cuda_each_token_is_the_float32_models_best_within_rounding(target, method, guesses):
    engine = EmbeddedEngine(target, tiny.draft(target, None, method), device="cuda")
    for answer in engine.generate(tiny.token_prompts(1, 70, 9), Decoding(30, 0, guesses, 2)):
        tokens = torch.tensor([answer.prompt_ids + answer.token_ids[:-1]])
        logits = target.float()(tokens).logits[0, len(answer.prompt_ids) - 1 :]
        chosen = logits.gather(1, torch.tensor(answer.token_ids)[:, None])
        assert (logits.amax(1, keepdim=True) - chosen).max() < 0.25


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["eagle3", "dspark"])
def test_on_cuda_replayed_graphs_give_the_same_tokens_and_guesses(method, monkeypatch):
    target, replays, replay = tiny.model("qwen3"), [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replays.append(replay(g)))
    engine = EmbeddedEngine(target, tiny.draft(target, None, method), device="cuda")
    propose, guesses = engine.proposer.propose, []
    engine.proposer.propose = lambda *given: guesses.append(propose(*given)) or guesses[-1]

    def run():
        guesses.clear()
        decoding = Decoding(40, 0, 3, 2, adaptive=False, logprobs=True)
        answers = engine.generate(tiny.token_prompts(1, 70, 9), decoding)
        return [(x.token_ids, x.logprobs) for x in answers], list(guesses)

    replayed, count = run(), len(replays)
    engine.target.capturable = False
    assert run() == replayed
    assert len(replays) == count > 40


@pytest.mark.gpu
def test_on_cuda_the_main_job_trains_a_draft_that_is_accepted(tmp_path):
    model = tiny.save(tmp_path / "model", "qwen3", dtype=torch.bfloat16)
    data = tiny.write_questions(tmp_path / "prompts.jsonl", 100)
    measured = optimize(
        model, tmp_path / "out", data=data, budget=150, engine="embedded"
    ).measurement
    assert measured.device == torch.cuda.get_device_name()
    assert measured.kl < (0.1 if "NVFP4" in measured.weights else 0.02)
    assert measured.speculation[-1].acceptance_length > 1.1
