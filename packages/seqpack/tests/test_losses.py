import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from paceline.seqpack import Head, linear_cross_entropy, linear_kl, linear_log_probs

HEADS = st.tuples(st.booleans(), st.sampled_from([1.0, 0.3]), st.sampled_from([None, 2.0]))
ROWS, CHUNKS = st.integers(0, 20), st.integers(1, 25)


def random_head(settings, width):
    biased, scale, softcap = settings
    bias = torch.randn(11, requires_grad=True) if biased else None
    return Head(torch.randn(11, width, requires_grad=True), bias, scale, softcap)


def whole_logits(hidden, head):
    logits = F.linear(hidden, head.weight, head.bias) * head.scale
    return head.softcap * torch.tanh(logits / head.softcap) if head.softcap else logits


def assert_same(value, expected, hidden, head):
    torch.testing.assert_close(value, expected, atol=1e-4, rtol=1e-4)
    inputs = [x for x in (hidden, head.weight, head.bias) if x is not None]
    upstream = torch.randn_like(value)
    gradients = [torch.autograd.grad(x, inputs, upstream) for x in (value, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@given(HEADS, ROWS, CHUNKS)
def test_cross_entropy_and_log_probs_equal_torchs_on_whole_logits(settings, rows, chunk_rows):
    torch.manual_seed(rows)
    hidden, head = torch.randn(rows, 8, requires_grad=True), random_head(settings, 8)
    targets, weights = torch.randint(11, (rows,)), torch.rand(rows)

    def each():
        return F.cross_entropy(whole_logits(hidden, head), targets, reduction="none")

    loss = linear_cross_entropy(hidden, head, targets, weights, chunk_rows=chunk_rows)
    assert_same(loss, (each() * weights).sum(), hidden, head)
    assert_same(
        linear_log_probs(hidden, head, targets, chunk_rows=chunk_rows), -each(), hidden, head
    )


@given(HEADS, HEADS, st.sampled_from([(), (3,)]), ROWS, CHUNKS, st.sampled_from([0.5, 1.0]))
def test_kl_equals_torchs_on_whole_logits(ours, theirs, students, rows, chunk_rows, temperature):
    torch.manual_seed(rows)
    hidden, head = torch.randn(*students, rows, 8, requires_grad=True), random_head(ours, 8)
    teacher, weights = (torch.randn(rows, 5), random_head(theirs, 5)), torch.rand(*students, rows)

    loss, agrees = linear_kl(
        hidden, head, *teacher, weights, teacher_temperature=temperature, chunk_rows=chunk_rows
    )

    log_q = whole_logits(hidden, head).log_softmax(-1)
    p = (whole_logits(*teacher).detach() / temperature).softmax(-1).expand_as(log_q)
    assert torch.equal(agrees, log_q.argmax(-1) == p.argmax(-1))
    assert_same(loss, (F.kl_div(log_q, p, reduction="none").sum(-1) * weights).sum(), hidden, head)


LOSSES = {
    "cross entropy": lambda x, w: linear_cross_entropy(x, w, torch.arange(len(x)) % 7),
    "log probs": lambda x, w: linear_log_probs(x, w, torch.arange(len(x)) % 7).sum(),
    "kl": lambda x, w: linear_kl(x, w, x.detach().flip(0), w)[0],
}


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_no_tensor_is_as_large_as_the_logits(loss):
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.append(result.numel() if torch.is_tensor(result) else 0)
            return result

    hidden, weight = (torch.randn(n, 4, requires_grad=True) for n in (1024, 20_000))
    with Sizes():
        loss(hidden, weight).backward()
    assert max(sizes) == 1024 * 20_000 / 4


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_bfloat16_products_give_nearly_the_float32_result(loss, dtype):
    exact = [torch.randn(n, 16).requires_grad_() for n in (40, 30)]
    rough = [x.detach().to(dtype).requires_grad_() for x in exact]
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.float32):
        value = loss(*rough)
    torch.testing.assert_close(value, loss(*exact), rtol=0.02, atol=0)
    for ours, theirs in zip(
        *map(torch.autograd.grad, (value, loss(*exact)), (rough, exact)), strict=True
    ):
        assert ours.dtype == dtype
        assert (ours - theirs).norm() < 0.05 * theirs.norm()
