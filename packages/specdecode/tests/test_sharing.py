"""Each case runs on Paceline's functions, and on vLLM's where it has the case."""

import sys
import weakref
from importlib import import_module

import pytest
import torch
from torch import nn

from paceline import specdecode
from paceline.specdecode import quantized_lm_head_copy, share_target_lm_head
from paceline.specdecode.product import KernelLinear

THEIRS = pytest.param(
    "vllm.v1.worker.gpu.spec_decode.eagle.utils",
    marks=[pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs vLLM")],
    id="vllm",
)


@pytest.fixture(params=["paceline.specdecode", THEIRS])
def library(request):
    return import_module(request.param)


def module(**parts):
    made = nn.Module()
    for name, part in parts.items():
        setattr(made, name, part)
    return made


def part(kind):
    weights = {"same": torch.ones(4, 2), "other": torch.eye(4, 2), "shorter": torch.ones(3, 2)}
    if kind == "packed":
        return module(weight_packed=torch.ones(4))
    return kind and module(weight=weights[kind])


CASES = pytest.mark.parametrize(
    ("flag", "own", "targets", "shared"),
    [
        (None, "other", "same", True),
        (False, "other", "same", True),
        (False, None, "packed", True),
        (True, None, "same", False),
        (True, "packed", "same", False),
        (True, "same", "packed", False),
        (True, "same", "same", True),
        (True, "other", "same", False),
        (True, "shorter", "same", False),
    ],
)


@CASES
def test_when_a_head_is_shared(library, flag, own, targets, shared):
    flags = {} if flag is None else {"has_own_lm_head": flag}
    draft, head = module(lm_head=(own := part(own)), **flags), part(targets)
    assert library.share_target_lm_head(draft, head, None) is (head if shared else None)
    assert draft.lm_head is (head if shared else own)


@CASES
@pytest.mark.parametrize("name", ["embed_tokens", "embedding"])
def test_when_an_embedding_is_shared(library, name, flag, own, targets, shared):
    draft = module(**{} if flag is None else {"has_own_embed_tokens": flag})
    inner, embedding = module(embed_tokens=part(own)), part(targets)
    before = weakref.ref(inner.embed_tokens) if own else lambda: None
    library.maybe_share_target_embed(draft, inner, module(**{name: embedding}))
    assert inner.embed_tokens is (embedding if shared else before())
    assert (before() is None) == (shared or not own)


def test_the_language_models_head_comes_before_the_top_level_one(library):
    inner, outer = part("same"), part("same")
    assert library.get_target_lm_head(module(lm_head=outer), module(lm_head=inner)) is inner
    assert library.get_target_lm_head(module(lm_head=outer), module()) is outer
    assert library.get_target_lm_head(module(), module()) is None


def test_a_lora_wrapper_is_unwrapped(library):
    wrapper, inner = getattr(library, "BaseLayerWithLoRA", nn.Module)(), module()
    wrapper.base_layer = part("same")
    for functions in (library, specdecode):
        functions.maybe_share_target_embed(module(), inner, module(embed_tokens=wrapper))
        assert vars(inner)["_modules"].pop("embed_tokens") is wrapper.base_layer


@pytest.mark.parametrize("placeholder", [False, True])
def test_a_missing_embedding_is_an_error_only_for_a_draft_that_needs_it(library, placeholder):
    class NeedyDraft(nn.Module):
        pass

    missing = getattr(library, "PPMissingLayer", nn.Identity)()
    target, own = module(embed_tokens=missing) if placeholder else module(), part("same")
    for functions in (library, specdecode):
        with pytest.raises(RuntimeError, match="NeedyDraft"):
            functions.maybe_share_target_embed(NeedyDraft(), module(embed_tokens=own), target)
        functions.maybe_share_target_embed(NeedyDraft(), bare := module(), target)
        owner = module(embed_tokens=own, has_own_embed_tokens=True)
        functions.maybe_share_target_embed(owner, owner, target)
        assert (hasattr(bare, "embed_tokens"), owner.embed_tokens) == (False, own)


def test_with_pipeline_stages_only_a_draft_with_the_flag_is_touched():
    target = module(embed_tokens=part("same"))
    for flags in ({}, {"has_own_embed_tokens": False}):
        draft = module(embed_tokens=part("other"), **flags)
        specdecode.maybe_share_target_embed(draft, draft, target, pipeline_size=2)
        assert (draft.embed_tokens is target.embed_tokens) == bool(flags)


@pytest.mark.parametrize(
    ("flag", "head", "can_share"),
    [(True, "same", True), (False, None, True), (False, "same", False)],
)
def test_a_head_that_is_not_shared_cannot_be_quantized(library, flag, head, can_share):
    draft = module(lm_head=(own := part("other")), has_own_lm_head=flag)
    assert library.share_target_lm_head(draft, part(head), None, can_share) is None
    with pytest.raises(ValueError, match="share"):
        library.share_target_lm_head(draft, part(head), "fp8", can_share)
    draft.quantizes_own_lm_head = True
    assert library.share_target_lm_head(draft, part(head), "fp8", can_share) is None
    assert draft.lm_head is own


def test_heads_are_compared_a_piece_at_a_time(monkeypatch):
    sizes, equal, weight = [], torch.equal, torch.zeros(2**14, 2**10, dtype=torch.int8)
    monkeypatch.setattr(torch, "equal", lambda a, b: sizes.append(a.numel()) or equal(a, b))
    draft = module(lm_head=module(weight=weight.clone()), has_own_lm_head=True)
    weight[-1, -1] = 1
    assert share_target_lm_head(draft, module(weight=weight), None) is None
    assert max(sizes) <= weight.numel() / 4


@pytest.mark.parametrize(
    ("format", "error", "share"), [("int8", 0.01, 0.52), ("fp8", 0.04, 0.52), ("nvfp4", 0.12, 0.29)]
)
def test_a_copy_is_close_smaller_and_refreshed_in_place(format, error, share):
    head, x = nn.Linear(128, 50, bias=False).bfloat16().requires_grad_(False), torch.randn(9, 128)
    draft, before = module(), head.weight.clone()
    copy = share_target_lm_head(draft, head, format)
    assert draft.lm_head is copy
    assert torch.equal(head.weight, before)
    assert sum(t.nbytes for t in copy.state_dict().values()) < share * head.weight.nbytes
    places = [t.data_ptr() for t in copy.state_dict().values()]
    for _ in range(2):
        expected = x @ head.weight.float().T
        for layer in (copy, KernelLinear([copy], torch.device("cpu"), torch.float32)):
            assert (layer(x) - expected).norm() < error * expected.norm()
        head.weight.normal_()
        copy.refresh()
    assert [t.data_ptr() for t in copy.state_dict().values()] == places


def test_an_fp8_copy_has_a_scale_a_row_with_a_floor():
    head = module(weight=torch.tensor([[0.0, 0.0], [2.0, -896.0]]))
    assert quantized_lm_head_copy(head, "fp8").scale.flatten().tolist() == pytest.approx(
        [1 / 448 / 512, 2]
    )


@pytest.mark.parametrize(
    ("head", "format", "cause"),
    [
        (nn.Linear(16, 4), "fp8", "no bias"),
        (part("packed"), "fp8", "unquantized"),
        (module(weight=torch.ones(4, 16).to(torch.float8_e4m3fn)), "int8", "unquantized"),
        (nn.Linear(24, 4, bias=False), "nvfp4", "24 inputs"),
        (nn.Linear(16, 4, bias=False), "int4", "int4"),
    ],
)
def test_a_head_that_cannot_be_copied_is_refused(head, format, cause):
    with pytest.raises(ValueError, match=cause):
        quantized_lm_head_copy(head, format)
