import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from paceline.seqpack import linear_kl


@given(
    students=st.sampled_from([(), (3,)]),
    rows=st.integers(1, 20),
    chunk_rows=st.integers(1, 25),
    temperature=st.sampled_from([0.5, 1.0]),
)
def test_chunked_kl_equals_torchs_on_whole_logits(students, rows, chunk_rows, temperature):
    torch.manual_seed(rows)
    hidden = torch.randn(*students, rows, 8, requires_grad=True)
    weight = torch.randn(11, 8, requires_grad=True)
    teacher, teacher_weight, scale = (
        torch.randn(rows, 5),
        torch.randn(11, 5),
        torch.rand(*students, rows),
    )

    loss, agrees = linear_kl(
        hidden,
        weight,
        teacher,
        teacher_weight,
        scale,
        teacher_temperature=temperature,
        chunk_rows=chunk_rows,
    )

    log_q = F.linear(hidden, weight).log_softmax(-1)
    p = (F.linear(teacher, teacher_weight) / temperature).softmax(-1).expand_as(log_q)
    expected = (F.kl_div(log_q, p, reduction="none").sum(-1) * scale).sum()
    torch.testing.assert_close(loss, expected)
    assert torch.equal(agrees, log_q.argmax(-1) == p.argmax(-1))
    gradients = [torch.autograd.grad(3 * value, (hidden, weight)) for value in (loss, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_nothing_as_large_as_the_logits_is_kept_for_backward():
    hidden, weight = torch.randn(64, 4, requires_grad=True), torch.randn(500, 4)
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()), lambda x: x):
        linear_kl(hidden, weight, torch.randn(64, 4), weight)
    assert sizes == [hidden.numel()]
