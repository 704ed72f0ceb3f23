"""`paceline quantize`, and recipes with a `quant` section."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import quantized
import tiny
from invoking import assert_refused, paceline
from paceline.pipelines import quantizing
from paceline.pipelines.quality import Quality
from paceline.quant import FORMATS
from paceline.train import MetricsLog

pytestmark = pytest.mark.slow

RECIPE = """\
kind: distill
model: model
data: chats.jsonl
steps: 4
capacity: 256
save_every: 2
quant: {format: int4, calibration_tokens: 512}
"""


@pytest.fixture(autouse=True)
def _inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.save("model", dtype=torch.bfloat16, **quantized.SIZES)
    rows = [{"question": q, "answer": q[::-1]} for q in tiny.questions(40)]
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    monkeypatch.setattr(quantizing, "_MOST_TOKENS", {"cpu": 3000})
    (tmp_path / "recipe.yaml").write_text(RECIPE)


def run(*options, data=("--data", "chats.jsonl"), model="model"):
    result = paceline("quantize", model, "--out", "out", "--json", *data, *options)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def steps(report):
    return [(attempt["format"], attempt["step"]) for attempt in report["attempts"]]


def true_kl(folder):
    """On other chats, by transformers alone."""
    models = [
        AutoModelForCausalLM.from_pretrained(f, dtype=torch.float32) for f in ("model", folder)
    ]
    total = []
    for question in tiny.questions(8, seed=1):
        turns = [
            {"role": "user", "content": question},
            {"role": "assistant", "content": question[::-1]},
        ]
        ids = tiny.tokenizer().apply_chat_template(turns, return_tensors="pt")["input_ids"]
        log_p, log_q = (m(ids).logits[0, -len(question) - 2 : -1].log_softmax(-1) for m in models)
        total.append((log_p.exp() * (log_p - log_q)).sum(-1).detach())
    return float(torch.cat(total).mean())


@pytest.mark.parametrize("format", ["int8", "int4"])
def test_the_report_has_the_exports_kl_size_and_sensitive_layers(tmp_path, format):
    report = run("--format", format)
    assert [step for _, step in steps(report)] == ["rounded", "fitted"][: 1 + (format == "int4")]
    assert report["kl"] == pytest.approx(true_kl("out/target"), rel=0.3)
    assert report["kl_limit"] == {"int8": 0.02, "int4": 0.1}[format]
    assert report["bytes"] == (tmp_path / "out/target/model.safetensors").stat().st_size
    assert report["bytes"] < 0.62 * report["original_bytes"]
    assert sum(layer["share"] for layer in report["sensitive_layers"]) == pytest.approx(1)


@pytest.mark.parametrize("data", [(), ("--data", "prompts.jsonl")])
def test_the_model_writes_the_text_that_the_data_lacks(tmp_path, data):
    tiny.write_questions(tmp_path / "prompts.jsonl", 30)
    report = run("--format", "fp8", "--kv-cache", "--modelopt", "--max-kl", 1, data=data)
    assert 0 < report["kl"] < 0.1
    assert (tmp_path / "out/target-modelopt/hf_quant_config.json").exists()
    assert "model.layers.0.self_attn.k_scale" in load_file("out/target/model.safetensors")
    run("--overwrite")
    assert not (tmp_path / "out/target-modelopt").exists()


def test_recovery_distils_even_within_the_limit():
    report = run("--format", "int8", "--recover")
    assert [step for _, step in steps(report)] == ["rounded", "fitted", "distilled"]
    assert report["kl"] < report["attempts"][0]["kl"] < 0.02


def test_past_the_limit_it_distils_and_then_keeps_the_worst_layer_in_floats():
    model = quantized.original(dtype=torch.bfloat16)
    attention = model.model.layers[0].self_attn
    attention.v_proj.weight[::32] = 0  # These channels carry nothing, yet they set the scales.
    attention.o_proj.weight[:, ::64] = 50
    model.save_pretrained("model")
    report = run("--format", "int4", "--max-kl", 0.01)
    done = ["rounded", "fitted", "distilled", "kept in floats"]
    assert [step.split("layers ")[-1] for _, step in steps(report)] == done
    assert report["sensitive_layers"][0]["layer"] == "model.layers.0.self_attn.o_proj"
    assert report["sensitive_layers"][0]["layer"] in report["float_layers"]
    assert true_kl("out/target") < 0.01 < report["attempts"][2]["kl"]


def test_a_named_format_is_never_replaced_and_its_work_is_kept(tmp_path):
    options = "--format", "int4", "--max-kl", 1e-4, "--data", "chats.jsonl"
    result = paceline("quantize", "model", "--out", "out", *options)
    assert_refused(result, "over the limit of 0.0001")
    kept = json.loads((tmp_path / "out/.paceline-partial/new/quantization.json").read_text())
    assert f"{kept['kl']:.3g} nats" in result.stderr
    assert {attempt["format"] for attempt in kept["attempts"]} == {"int4"}
    assert not (tmp_path / "out/target").exists()
    target = "out/.paceline-partial/new/target"
    assert_refused(paceline("draft", target, "--out", "out"), "delete its own input")


def test_a_failure_in_distillation_keeps_the_fitted_model(monkeypatch):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr("paceline.train.loop.backward_step", out_of_memory)
    *_, fitted, last = run("--format", "int4", "--recover")["attempts"]
    assert last["kl"] == fitted["kl"]


def test_with_no_time_left_and_one_word_answers_it_still_judges_on_many_tokens(
    tmp_path, monkeypatch
):
    rows = [{"question": question, "answer": "7"} for question in tiny.questions(40)]
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    monkeypatch.setattr(quantizing.Stage, "_left", 0.0)
    assert run("--format", "nvfp4", "--max-kl", 5, "--recover")["kl_tokens"] > 100


def test_the_devices_own_format_gives_way_to_a_safer_one(monkeypatch):
    chains = {}
    for capability in (8, 0), (9, 0), (10, 0):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _, c=capability: c)
        chains[capability[0]] = [f.name for f in Quality().formats(torch.device("cuda"))]
    assert chains == {8: ["int8"], 9: ["fp8", "int8"], 10: ["nvfp4", "fp8", "int8"]}
    monkeypatch.setattr(Quality, "formats", lambda *_: [FORMATS["nvfp4"], FORMATS["int8"]])
    report = run("--max-kl", 2e-3)
    assert steps(report)[2] == ("nvfp4", "distilled")
    assert (report["format"], steps(report)[-1]) == ("int8", ("int8", "rounded"))


def test_a_model_too_large_for_the_device_goes_layer_by_layer(monkeypatch):
    whole = run("--format", "nvfp4", "--max-kl", 5)
    monkeypatch.setattr(quantizing, "_COPIES", 1e9)
    report = run("--format", "nvfp4", "--max-kl", 5, "--overwrite")
    assert (report["layer_by_layer"], whole["layer_by_layer"]) == (True, False)
    assert report["kl"] == pytest.approx(whole["kl"], rel=0.05)
    assert_refused(paceline("quantize", "model", "--out", "new"), "Give --data")


def test_experts_are_quantized_and_the_engine_answers_with_them():
    tiny.save("moe", "qwen3_moe", **quantized.SIZES)
    assert run("--format", "int4", "--max-kl", 1, "--recover", model="moe")["kl"] > 0
    result = paceline("generate", "out", "Hello", "--max-new-tokens", 6, "--json")
    ids = tiny.tokenizer().apply_chat_template(
        [{"role": "user", "content": "Hello"}], add_generation_prompt=True, return_tensors="pt"
    )["input_ids"]
    theirs = AutoModelForCausalLM.from_pretrained("out/target").generate(ids, max_new_tokens=6)
    assert json.loads(result.stdout)["token_ids"] == theirs[0, ids.shape[1] :].tolist()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--modelopt"], "needs --format fp8"),
        (["--max-kl", "nan"], "must be above zero"),
        (["--keep", "*.nothing"], "keep has *.nothing"),
        (["--budget", "2s"], "too short to quantize"),
    ],
)
def test_a_bad_option_is_refused_and_leaves_nothing(tmp_path, options, cause):
    assert_refused(paceline("quantize", "model", "--out", "out", *options), cause)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "overrides",
    [
        ["lora.rank=4"],
        ["full_weights=true", "quant.format=nvfp4"],
        ["kind=sft", "quant.format=w8a8", "quant.kv_cache=true"],
        ["kind=sft", "lora.rank=4", "activation_checkpointing=true"],
    ],
    ids=" ".join,
)
def test_a_quantized_run_resumes_bit_for_bit_and_exports_what_it_trained(
    tmp_path, monkeypatch, overrides
):
    def train(out):
        result = paceline("train", "recipe.yaml", "--out", out, "--json", *overrides)
        return json.loads(result.stdout)

    def stop(self, step, figures):
        if step == 3:
            raise OSError("stopped")
        write(self, step, figures)

    whole, write = train("whole"), MetricsLog.write
    with monkeypatch.context() as patch:
        patch.setattr(MetricsLog, "write", stop)
        with pytest.raises(OSError, match="stopped"):
            train("stopped")
    monkeypatch.setattr("paceline.quant.quantize", None)
    assert train("stopped")["resumed_from"] == 2
    files = (tmp_path / out / "model/model.safetensors" for out in ("whole", "stopped"))
    assert next(files).read_bytes() == next(files).read_bytes()
    first, *_, last = map(json.loads, (tmp_path / "whole/metrics.jsonl").read_text().splitlines())
    assert last["eval_loss"] != first["initial_eval_loss"]
    assert whole["eval_loss"] == pytest.approx(
        last["eval_loss"], rel=0.2 if "full" in overrides[0] else 0.03
    )


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("quant.formt=fp8", "The nearest is quant.format"),
        ("quant.group_size=48", "group size is 48"),
        ("quant=null", "quant is None"),
        ("lora.dropout=0.1", "only rank and alpha"),
    ],
)
def test_a_bad_quant_section_is_refused(override, cause):
    assert_refused(paceline("train", "recipe.yaml", "--out", "out", override), cause)
