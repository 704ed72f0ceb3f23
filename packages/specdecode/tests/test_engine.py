from collections import Counter

import pytest
import torch
from torch._dynamo.utils import counters

import tiny
from paceline.draft import acceptance_length, objective_for, with_states
from paceline.draft.acceptance import right_guesses
from paceline.quant import load_quantized, quantize, save_quantized
from paceline.seqpack import InputError, collate
from paceline.specdecode import Acceptance, Completion, Decoding, EmbeddedEngine
from speculating import narrow, speculating, tokens_of

PROMPTS = tiny.token_prompts(1, 45, 7, 30)


def transformers_greedy(model, prompt, count):
    tokens = model.generate(torch.tensor([prompt]), max_new_tokens=count, eos_token_id=None)
    return tokens[0, len(prompt) :].tolist()


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_int8_greedy_tokens_equal_transformers_on_modelopts_model(tmp_path, family, compiled):
    model = tiny.model(family)
    quantize(model)
    save_quantized(model, tmp_path)
    engine = EmbeddedEngine(load_quantized(tmp_path), stop_tokens=(), compiled=compiled)
    expected = [transformers_greedy(model, prompt, 20) for prompt in PROMPTS]
    for batch_size in (1, 3):
        assert tokens_of(engine.generate(PROMPTS, Decoding(20, batch_size=batch_size))) == expected


@pytest.mark.parametrize("family", tiny.OTHER_FAMILIES)
def test_experts_and_gemma_give_transformers_tokens_logits_and_states(family):
    model = tiny.target(family)
    engine = EmbeddedEngine(model, tiny.draft(model), stop_tokens=())
    taps = engine.proposer.config.taps
    for answer in engine.generate(PROMPTS, Decoding(8, 0, 2, batch_size=3, keep_states=taps)):
        example = answer.as_example()
        output = model(example.input_ids[None], output_hidden_states=True)
        logits = engine.target.logits(example.features["final"])
        torch.testing.assert_close(logits, output.logits[0], atol=2e-3, rtol=0)
        states = torch.cat(output.hidden_states)[list(taps)].transpose(0, 1)
        torch.testing.assert_close(example.features["taps"], states, atol=5e-3, rtol=0)
        assert logits[len(answer.prompt_ids) - 1 :].argmax(-1).tolist() == answer.token_ids


@pytest.mark.parametrize("method", tiny.METHODS)
@pytest.mark.parametrize("batch_size", [1, 3])
def test_a_shared_start_is_run_once_and_changes_nothing(method, batch_size):
    engine, (start, a, b) = speculating(method)[2], narrow(tiny.token_prompts(40, 5, 9))
    engine.stop_tokens, prompts = frozenset(), [start + a, start + b, start + b, start[:7], a]
    decoding = Decoding(
        12, 0, 3, batch_size, keep_states=engine.proposer.config.taps, adaptive=False
    )
    rows = []
    with engine.target.body.register_forward_hook(lambda *call: rows.append(call[2][0].shape[1])):
        together = engine.generate(prompts, decoding)
    assert max(rows[1:]) <= max(len(b) + 1, 4 * batch_size)
    for prompt, ours in zip(prompts, together, strict=True):
        [alone] = engine.generate([prompt], decoding)
        assert (ours.token_ids, ours.accepted) == (alone.token_ids, alone.accepted)
        torch.testing.assert_close(ours.as_example().features, alone.as_example().features)


@pytest.mark.slow
def test_one_layer_is_compiled_and_a_later_engine_reads_it_from_disk():
    EmbeddedEngine(tiny.model())
    counters.clear()
    EmbeddedEngine(tiny.model()).generate(PROMPTS, Decoding(3))
    assert counters["inductor"]["fxgraph_cache_hit"] == 0
    assert counters["inductor"]["fxgraph_cache_miss"] == 0


@pytest.mark.slow
def test_a_stored_layer_is_not_used_for_one_that_differs_only_in_a_constant():
    models = [tiny.model(), tiny.model(rms_norm_eps=1.0)]
    expected = [transformers_greedy(model, PROMPTS[1], 20) for model in models]
    engines = (EmbeddedEngine(model, stop_tokens=()) for model in models)
    assert [e.generate(PROMPTS[1:2], Decoding(20))[0].token_ids for e in engines] == expected
    assert expected[0] != expected[1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_kept_states_equal_transformers_and_the_model_is_left_alone(dtype):
    model = tiny.model("qwen3", dtype)
    engine = EmbeddedEngine(model, compiled=False)
    completions = engine.generate(
        tiny.token_prompts(600, 5), Decoding(6, batch_size=2, keep_states=(0, 3))
    )
    assert model.dtype == dtype
    for completion in completions:
        example = completion.as_example()
        output = model.float().model(example.input_ids[None], output_hidden_states=True)
        taps = torch.stack([output.hidden_states[0][0], output.hidden_states[3][0]], 1)
        expected = {"taps": taps, "final": output.last_hidden_state[0]}
        torch.testing.assert_close(example.features, expected, atol=2e-4, rtol=1e-4)
        assert example.input_ids[example.loss_mask].tolist() == completion.token_ids[:-1]


@pytest.mark.parametrize("method", tiny.METHODS)
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_engine_accepts_just_what_training_predicts(method, compiled):
    model, draft, engine = speculating(method, compiled)
    engine.stop_tokens, seen = frozenset(), Counter()
    objective = objective_for(draft, model)
    decoding = Decoding(
        200, 5.0, 3, batch_size=2, seed=0, keep_states=draft.config.taps, adaptive=False
    )
    for completion in engine.generate(narrow(tiny.token_prompts(9, 512, 600)), decoding):
        batch, start = collate([completion.as_example()]), 0
        runs = right_guesses(draft, objective, batch, 3)
        for run in completion.accepted[:-3]:
            assert run == runs[start]
            start += run + 1
            seen[run] += 1
        length = acceptance_length(draft, objective, [batch], 3)
        assert length == pytest.approx(Acceptance.of([completion], 3).length, rel=0.02)
    assert set(seen) == {0, 1, 2, 3}


def test_gemma_3_gives_transformers_tokens_with_lookup():
    model = tiny.model("gemma3_text", **tiny.GEMMA3)
    engine = EmbeddedEngine(model, "ngram", stop_tokens=())
    expected = [transformers_greedy(model, prompt, 20) for prompt in PROMPTS]
    assert tokens_of(engine.generate(PROMPTS, Decoding(20, 0, 3, batch_size=3))) == expected


@pytest.mark.slow
def test_a_cpu_replays_compiled_layers_with_no_torch_operator_in_them():
    model = tiny.model()
    engine = EmbeddedEngine(model, stop_tokens=())
    engine.generate(PROMPTS[2:3], Decoding(4))
    with torch.profiler.profile() as profile:
        [answer] = engine.generate(PROMPTS[2:3], Decoding(4))
    calls = Counter(event.name for event in profile.events())
    assert (calls["paceline::panel_matmul"], calls["paceline::attention"]) == (4, 0)  # the head
    assert answer.token_ids == transformers_greedy(model, PROMPTS[2], 4)


def test_the_last_tap_is_the_last_layers_output_before_the_norm():
    model, taps = tiny.model(), (4,)
    engine = EmbeddedEngine(model, compiled=False)
    batch = collate([engine.generate(PROMPTS[2:3], Decoding(3, keep_states=taps))[0].as_example()])
    for features in (batch.features, with_states(model, batch, taps).features):
        normed = model.model.norm(features["taps"][:, 0])
        torch.testing.assert_close(normed, batch.features["final"], atol=2e-4, rtol=0)
        assert not torch.allclose(normed, features["taps"][:, 0], atol=0.1)


def test_an_answer_ends_at_the_context_length_and_a_longer_prompt_is_refused():
    model = tiny.model("mistral", max_position_embeddings=32)
    engine = EmbeddedEngine(model, tiny.draft(model), stop_tokens=(), compiled=False)
    [answer] = engine.generate(tiny.token_prompts(28), Decoding(10**9, speculative_tokens=5))
    assert len(answer.token_ids) == 4
    with pytest.raises(InputError, match="Prompt 2 has 32 tokens"):
        engine.generate(tiny.token_prompts(3, 32), Decoding())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"hidden_size": 64}, "hidden_size is 64"),
        ({"vocab_size": 300}, "vocab_size is 300"),
        ({"num_hidden_layers": 6}, r"layer_ids are \[3, 4, 5\]"),
    ],
)
def test_a_draft_for_another_target_is_refused(change, cause):
    with pytest.raises(InputError, match=cause):
        EmbeddedEngine(tiny.model(), tiny.draft(tiny.model(**change)), compiled=False)


def test_acceptance_length_counts_the_targets_own_token():
    acceptance = Acceptance.of([Completion(0, [1], accepted=[0, 2, 1, 2])], speculative_tokens=2)
    assert (acceptance.rates, acceptance.length) == ([0.75, 0.5], 2.25)
