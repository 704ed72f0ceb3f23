"""Each row of the policy worker's contract."""

from contextlib import suppress

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import quantized
import tiny
from paceline import quant
from paceline.quant import FORMATS, QuantPolicyWorker, Scheme
from paceline.quant.layers import tensor_quantizers
from paceline.seqpack import InputError

TOKENS = torch.tensor(tiny.token_prompts(20))


def worker_for(format="fp8", family="llama", seed=0, model=None, **options):
    scheme, batches = Scheme(format, kv_cache=True), [quantized.batch(seed=seed)]
    return QuantPolicyWorker(model or quantized.original(family), scheme, batches, **options)


def never_read():
    raise AssertionError("It was calibrated again.")
    yield


def snapshot(model):
    tensors = {name: x.flatten().float().tolist() for name, x in model.state_dict().items()}
    quantizers = tensor_quantizers(model).items()
    flags = {name: (q.is_enabled, getattr(q, "config", None)) for name, q in quantizers}
    return tensors, flags, [(name, id(m._modules)) for name, m in model.named_modules()]


def test_a_quantized_model_is_not_calibrated_again():
    model = quantized.model("fp8")
    before = snapshot(model)
    QuantPolicyWorker(model, "int4", never_read())
    assert snapshot(model) == before


def test_the_cache_is_keyed_by_weights_scheme_and_data(tmp_path, monkeypatch):
    first = worker_for("nvfp4", cache=tmp_path)
    changed = quantized.original()
    changed.model.layers[1].mlp.up_proj.weight[7, 7] += 1e-3
    for options in ({"format": "fp8"}, {"seed": 1}, {"model": changed}):
        worker_for(**{"format": "nvfp4"} | options, cache=tmp_path)
    assert len(list(tmp_path.iterdir())) == 4
    monkeypatch.setattr("paceline.quant.worker.quantize", None)
    again = worker_for("nvfp4", cache=tmp_path)
    assert torch.equal(again.model(TOKENS).logits, first.model(TOKENS).logits)


@pytest.mark.parametrize("format", FORMATS)
def test_a_checkpoint_restores_quantizers_before_it_loads_through_a_symlink(tmp_path, format):
    saved = QuantPolicyWorker(quantized.trained(format, "qwen3_moe", kv_cache=True))
    saved.save_checkpoint(tmp_path / "step")
    (tmp_path / "latest").symlink_to(tmp_path / "step")
    original = quantized.original("qwen3_moe")
    expected = original(TOKENS).logits
    worker = QuantPolicyWorker(original, calibration=never_read(), checkpoint=tmp_path / "latest")
    assert torch.equal(worker.model(TOKENS).logits, saved.model(TOKENS).logits)
    assert worker.get_quantizer_stats() == saved.get_quantizer_stats()
    with worker.use_reference_model():
        assert torch.equal(worker.model(TOKENS).logits, expected)


def test_loading_drops_what_the_checkpoint_does_not_have(tmp_path):
    worker = worker_for("int4")
    expected = worker.model(TOKENS).logits
    worker.save_checkpoint(tmp_path)
    quant.fit(worker.model, quantized.batch())
    worker.load_checkpoint(tmp_path)
    assert torch.equal(worker.model(TOKENS).logits, expected)


def test_a_model_that_modelopt_quantized_is_saved_and_folded(tmp_path):
    import modelopt.torch.quantization as mtq

    model = mtq.quantize(quantized.original(), mtq.INT4_BLOCKWISE_WEIGHT_ONLY_CFG)
    QuantPolicyWorker(model).save_checkpoint(tmp_path)
    worker, plain = (
        QuantPolicyWorker(quantized.original(), checkpoint=tmp_path),
        quantized.original(),
    )
    plain.load_state_dict(dict(worker.folded_weights()), strict=False)
    assert torch.equal(plain(TOKENS).logits, model(TOKENS).logits)


def test_a_failed_save_leaves_the_last_checkpoint_and_a_users_folder_whole(tmp_path):
    def full_disk(model, folder):
        (folder / "half").touch()
        raise OSError("No space left")

    worker_for().save_checkpoint(tmp_path / "run" / "step")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(OSError, match="No space"):
        worker_for(save=full_disk).save_checkpoint(tmp_path / "run" / "step")
    with pytest.raises(InputError, match="not a checkpoint"):
        worker_for().save_checkpoint(tmp_path / "run")
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize(
    ("context", "changes"),
    [
        ("disable_quantization", {1}),
        ("use_reference_model", {0, 1}),
        ("without_model_config", {1}),
        ("hide_tensor_quantizers", {0, 1, 2}),
    ],
)
def test_a_context_restores_the_model_exactly_after_an_exception(context, changes):
    worker = worker_for()
    model, layer = worker.model, worker.model.model.layers[0].mlp
    layer.up_proj.weight += 0.01
    layer.down_proj.weight_quantizer.disable()
    layer.up_proj.weight_quantizer.config = "a model's"
    before, logits = snapshot(model), model(TOKENS).logits
    with suppress(ZeroDivisionError), getattr(worker, context)():
        during = snapshot(model)
        model(TOKENS)
        raise ZeroDivisionError
    assert {i for i in range(3) if during[i] != before[i]} == changes
    assert snapshot(model) == before
    assert torch.equal(model(TOKENS).logits, logits)


def test_statistics_count_quantizers_and_name_a_bad_scale():
    worker = worker_for()
    counts = {"total": 56, "enabled": 32, "with_amax": 32, "positive_amax": 32, "kv_amax": 4}
    assert worker.get_quantizer_stats() == counts
    for bad in (torch.inf, torch.nan):
        worker.model.model.layers[1].self_attn.v_bmm_quantizer._amax.fill_(bad)
        for call in (worker.get_quantizer_stats, lambda: next(worker.folded_weights())):
            with pytest.raises(InputError, match=r"layers\.1\.self_attn\.v_bmm_quantizer"):
                call()


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_folded_weights_run_unquantized_as_the_policy_runs(family):
    worker, plain = QuantPolicyWorker(quantized.trained("int4", family)), quantized.original(family)
    assert not plain.load_state_dict(dict(worker.folded_weights()), strict=False).unexpected_keys
    torch.testing.assert_close(plain(TOKENS).logits, worker.model(TOKENS).logits)


def test_the_stream_ends_with_the_calibrated_cache_scales():
    original, seen = quantized.original(), []
    original.model.layers[1].self_attn.v_proj.register_forward_hook(lambda *x: seen.append(x[2]))
    name, scale = list(worker_for(model=original).folded_weights())[-1]
    assert name == "model.layers.1.self_attn.v_scale"
    assert float(scale) == pytest.approx(2 * float(seen[0].abs().max()) / 448)


@pytest.mark.parametrize("stream", ["folded_weights", "compressed_weights"])
def test_streaming_holds_one_extra_tensor_at_a_time(stream):
    """Every storage that an operation makes is watched."""
    from torch.utils._python_dispatch import TorchDispatchMode

    worker, made = worker_for("int4"), {}
    own = {x.untyped_storage().data_ptr() for x in worker.model.state_dict().values()}

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.nbytes >= 4096:
                storage = result.untyped_storage()
                if storage.data_ptr() not in own:
                    made[StorageWeakRef(storage)] = None
            return result

    alive = []
    with Watching():
        for _, tensor in getattr(worker, stream)():
            alive.append(sum(not storage.expired() for storage in made))
            del tensor
    assert max(alive) == 1


def test_a_failure_to_fold_names_the_parameter():
    worker = QuantPolicyWorker(quantized.trained("int4", "qwen3_moe"))
    worker.model.model.layers[1].mlp.experts.gate_up_proj_weight_quantizers[2]._scales = torch.ones(
        5
    )
    with pytest.raises(RuntimeError, match=r"layers\.1\.mlp\.experts\.gate_up_proj"):
        list(worker.folded_weights())
