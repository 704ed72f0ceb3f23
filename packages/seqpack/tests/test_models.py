"""Packed against unpacked, on transformers' own models and losses."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments

import tiny
from paceline.seqpack import (
    Example,
    InputError,
    PackingCollator,
    check_packed_logits,
    collate,
    packing_obstacle,
    sft_objective,
)

SLIDING = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
PACKED = {
    "llama": {},
    "mistral": {},
    "qwen3": {"max_window_layers": 1},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "gemma3_text": SLIDING | {"head_dim": 16, "final_logit_softcapping": 3.0},
    # Its window is in its mask alone.
    "qwen2_moe": SLIDING
    | {
        "use_sliding_window": True,
        "num_experts": 4,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 32,
    },
    "gemma4_text": SLIDING
    | {
        "head_dim": 16,
        "global_head_dim": 32,
        "vocab_size_per_layer_input": 258,
        "hidden_size_per_layer_input": 8,
    },
    "granite": {"logits_scaling": 4.0},
    "cohere": {"logit_scale": 0.25},
    "phi": {},  # Its head has a bias.
}
ALONE = {
    "gemma2": SLIDING | {"head_dim": 16, "attn_logit_softcapping": 1.0},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba": {},
    "phi3": {"pad_token_id": 0, "attn_implementation": "eager"},
}


def build(family, **changes):
    return tiny.model(
        family, num_hidden_layers=2, **(PACKED | ALONE)[family] | changes
    ).requires_grad_()


def examples(*lengths):
    return [
        Example(torch.tensor(ids), torch.rand(len(ids)) < 0.7)
        for ids in tiny.token_prompts(*lengths)
    ]


def unpacked_loss(model, examples):
    def one(example):
        ids = example.input_ids[None]
        labels = ids.where(example.loss_mask, -100)
        return model(ids, labels=labels, num_items_in_batch=1).loss

    return sum(map(one, examples))


def assert_same(packed, unpacked, model, reference):
    torch.testing.assert_close(packed, unpacked, rtol=1e-5, atol=0)
    ours = torch.autograd.grad(packed, list(model.parameters()))
    theirs = torch.autograd.grad(unpacked, list(reference.parameters()))
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=2e-4)


@pytest.mark.parametrize("family", PACKED | ALONE)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_packed_loss_and_gradients_equal_unpacked(family, checkpointing):
    model, batch = build(family).train(), examples(5, 50, 1, 27)
    for length in (20, 3, 50):  # They start as another does, for longer than the window too.
        ids = torch.cat([batch[1].input_ids[:length], batch[0].input_ids[: 50 - length]])
        batch.append(Example(ids, torch.rand(len(ids)) < 0.7))
    reference = copy.deepcopy(model)
    assert (packing_obstacle(model) is None) == (family in PACKED)
    if checkpointing:
        model.activation_checkpointing_enable()
    result = sft_objective(model, collate(batch))
    assert result.count == sum(example.loss_mask[1:].sum() for example in batch)
    assert_same(result.sum_loss, unpacked_loss(reference, batch), model, reference)
    check_packed_logits(model.eval())


def test_gemma_3s_multimodal_wrapper_packs_its_text():
    vision = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    text = tiny.config("gemma3_text", num_hidden_layers=2, head_dim=16, **SLIDING)
    config = AutoConfig.for_model("gemma3", text_config=text, vision_config=vision)
    model, batch = AutoModelForCausalLM.from_config(config).eval(), examples(30, 12)
    expected = unpacked_loss(model, batch)
    assert packing_obstacle(model) is None
    torch.testing.assert_close(sft_objective(model, collate(batch)).sum_loss, expected)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize("implementation", ["sdpa", "eager", "flex_attention"])
@torch.no_grad()
@torch.compiler.set_stance("force_eager")
def test_stock_attention_keeps_samples_apart_with_no_mask_beside_the_positions(
    family, implementation
):
    model, batch = build(family), examples(20, 13)
    expected = model(batch[1].input_ids[None]).logits
    inputs = collate(batch).for_transformers()
    leaky = model(**inputs, attention_mask=torch.ones(1, 33)).logits[:, 20:]
    assert (leaky - expected).abs().max() > 0.1
    model.set_attn_implementation(implementation)
    torch.testing.assert_close(model(**inputs).logits[:, 20:], expected, atol=1e-4, rtol=1e-4)


def test_flash_attention_gets_the_arguments_of_transformers_own_collator():
    from transformers import DataCollatorWithFlattening

    batch = [Example(e.input_ids, e.input_ids >= 0) for e in examples(4, 9, 2)]
    rows = [{"input_ids": example.input_ids.tolist()} for example in batch]
    expected, packed = (
        DataCollatorWithFlattening(return_flash_attn_kwargs=True)(rows),
        collate(batch),
    )
    ours = packed.for_transformers() | {"labels": packed.labels[None]}
    assert ours.pop("use_cache") is False
    torch.testing.assert_close(ours, dict(expected))


def test_nothing_grows_with_the_square_of_the_row():
    shapes = []

    class Shapes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            inputs = [tuple(x.shape) for x in args if torch.is_tensor(x)]
            shapes.append((function.__name__, inputs))
            return function(*args, **kwargs or {})

    model, batch = build("gemma3_text"), collate(examples(*[30] * 20))
    with Shapes():
        sft_objective(model, batch).sum_loss.backward()
    assert all(shape.count(600) < 2 for _, inputs in shapes for shape in inputs)
    assert {inputs[0][2] for name, inputs in shapes if "attention" in name} == {30}


@pytest.mark.parametrize(
    ("family", "cause"), [("lfm2", "carry state"), ("mamba", "carry state"), ("phi3", "eager")]
)
def test_the_collator_refuses_a_model_that_would_leak(family, cause):
    with pytest.raises(InputError, match=cause):
        PackingCollator(build(family))


def test_the_collator_takes_trls_mask_columns():
    rows = [{"input_ids": [1, 2, 3], "completion_mask": [0, 0, 1]}]
    assert PackingCollator(build("llama"))(rows)["labels"].tolist() == [[-100, -100, 3]]


def test_a_head_of_an_unknown_kind_is_refused():
    model = build("llama")
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits * 1.5)
    with pytest.raises(InputError, match="off its own"):
        check_packed_logits(model)


def test_the_trainer_learns_the_same_from_the_collator_as_from_single_samples(tmp_path):
    rows = [
        {"input_ids": e.input_ids.tolist(), "labels": e.input_ids.where(e.loss_mask, -100).tolist()}
        for e in examples(9, 30, 4, 17, 40, 6)
    ]

    def trained(batch_size, collator):
        model = build("mistral")
        arguments = TrainingArguments(
            tmp_path,
            use_cpu=True,
            num_train_epochs=1,
            optim="sgd",
            learning_rate=0.5,
            per_device_train_batch_size=batch_size,
            per_device_eval_batch_size=1,
            gradient_accumulation_steps=3 // batch_size,
            train_sampling_strategy="sequential",
            save_strategy="no",
            report_to="none",
        )
        trainer = Trainer(model, arguments, collator and collator(model), rows)
        trainer.train()
        return model, trainer.evaluate(rows)["eval_loss"]

    (packed, loss), (single, expected) = trained(3, PackingCollator), trained(1, None)
    assert loss == pytest.approx(expected, rel=1e-4)
    torch.testing.assert_close(packed.state_dict(), single.state_dict())
    assert not torch.allclose(packed.lm_head.weight, build("mistral").lm_head.weight, atol=1e-4)

    ids = torch.tensor(tiny.token_prompts(30, 30))
    options = {"attention_mask": torch.arange(30) >= torch.tensor([[0], [20]]), "max_new_tokens": 5}
    assert torch.equal(packed.generate(ids, **options), single.generate(ids, **options))
