"""`MegatronQuantPolicyWorker` and the one-rank back end, against the torch ones."""

from contextlib import suppress

import no_gpu
import pytest
import torch

import quantized
import tiny
from paceline import quant
from paceline.quant import MegatronQuantPolicyWorker
from paceline.quant.layers import tensor_quantizers
from paceline.seqpack import final_states, sft_objective
from paceline.train.step import backward_step

no_gpu.install()

from paceline.train.megatron import MegatronModel, MegatronTrainer  # noqa: E402

BATCHES = [quantized.batch(), quantized.batch(17, seed=1)]
PLAIN_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    store = tmp_path_factory.mktemp("group") / "store"
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=0, world_size=1)
    yield tiny.save(tmp_path_factory.mktemp("model"), **quantized.SIZES, **PLAIN_ROPE)
    torch.distributed.destroy_process_group()


def policy(folder, format, **options):
    model = MegatronModel(folder, torch.float32)
    return MegatronQuantPolicyWorker(model, format, BATCHES, bridge=model.bridge, **options)


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("format", quant.FORMATS)
def test_the_stream_has_the_weights_that_the_torch_worker_folds(folder, format, monkeypatch):
    monkeypatch.setattr("paceline.quant.quantizers.smooth", lambda *_: None)
    worker = policy(folder, format)
    expected = dict(quant.folded_weights(quantized.model(format, **PLAIN_ROPE)))
    streamed = dict(worker.folded_weights())
    assert streamed.keys() - {"lm_head.weight"} == expected.keys()
    for name, tensor in expected.items():
        assert_close(streamed[name], tensor)
    assert worker.get_quantizer_stats()["enabled"] == (8 if format in ("int8", "int4") else 16)


def test_each_weight_is_folded_only_when_it_is_read(folder):
    worker, folds = policy(folder, "int4"), []
    for name, quantizer in tensor_quantizers(worker.model).items():
        quantizer.register_forward_hook(lambda *_, name=name: folds.append(name))
    for _ in worker.folded_weights():
        assert len(set(folds)) <= 1
        folds.clear()


@pytest.mark.parametrize("distilling", [False, True])
def test_a_step_has_the_torch_loops_loss_and_gradient(folder, distilling):
    worker, plain = policy(folder, "int4"), quantized.model("int4", **PLAIN_ROPE)
    objectives = [
        quant.Distillation(model, True) if distilling else sft_objective
        for model in (worker.model, plain.requires_grad_())
    ]
    ours = MegatronTrainer(worker.model, 1e-3).step(objectives[0], BATCHES)
    theirs = backward_step(plain, objectives[1], BATCHES, 1.0)
    assert ours == pytest.approx({name: float(x) for name, x in theirs.items()}, rel=1e-3)


def test_the_reference_is_the_original_and_an_exception_restores_the_policy(folder):
    worker, batch = policy(folder, "fp8"), BATCHES[0]
    MegatronTrainer(worker.model, 1e-2).step(sft_objective, BATCHES)
    before = final_states(worker.model, batch)
    with suppress(ZeroDivisionError), worker.use_reference_model():
        reference = final_states(worker.model, batch)
        raise ZeroDivisionError
    assert_close(reference, final_states(quantized.original(**PLAIN_ROPE), batch))
    assert torch.equal(final_states(worker.model, batch), before)
    assert (before - reference).abs().max() > 0.1


def test_megatrons_gathering_hooks_never_see_a_quantizer(folder):
    worker = policy(folder, "fp8")
    ddp = worker.ddp = MegatronTrainer(worker.model, 1e-3).ddp
    ddp.use_forward_hook = True  # as with the distributed optimizer, which needs a GPU
    worker.enable_forward_pre_hook()
    hooked, quantizers = set(ddp.remove_forward_pre_hook_handles), tensor_quantizers(worker.model)
    assert hooked == set(worker.model.modules()) - set(quantizers.values())
    worker.disable_forward_pre_hook(param_sync=False)
    assert not ddp.remove_forward_pre_hook_handles
    with pytest.raises(NotImplementedError, match="vLLM"):
        worker.generate()


@pytest.mark.parametrize("format", ["int4", "nvfp4"])
def test_a_saved_run_resumes_bit_for_bit(folder, format, tmp_path):
    def start():
        worker = policy(
            folder,
            format,
            save=lambda _, path: trainer.save(path),
            load=lambda _, path: trainer.load(path),
        )
        trainer = MegatronTrainer(worker.model, 1e-3)
        return worker, lambda: [trainer.step(sft_objective, [batch]) for batch in BATCHES]

    worker, steps = start()
    first = steps()
    worker.save_checkpoint(tmp_path / "step")
    expected = steps()
    resumed, steps = start()
    for quantizer in tensor_quantizers(resumed.model).values():
        for buffer in quantizer.buffers():
            buffer *= 3
    resumed.load_checkpoint(tmp_path / "step")
    assert steps() == expected
    assert expected[0]["loss"] < first[0]["loss"]
    for ours, theirs in zip(resumed.folded_weights(), worker.folded_weights(), strict=True):
        assert torch.equal(ours[1], theirs[1])
