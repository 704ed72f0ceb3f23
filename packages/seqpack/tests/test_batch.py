import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from paceline.seqpack import Example, collate, packed_attention, thd_length_multiple, to_thd
from paceline.seqpack.recomputing import recomputing_pointwise

LENGTHS = st.lists(st.integers(1, 12), min_size=1, max_size=5)


def example(ids, mask):
    ids = torch.tensor(ids)
    return Example(ids, torch.tensor(mask, dtype=torch.bool), {"twice": 2 * ids})


def test_a_samples_last_token_never_predicts_the_next_samples_first():
    batch = collate([example([5, 6, 7], [0, 0, 1]), example([8, 9], [1, 1])])
    assert batch.input_ids.tolist() == [5, 6, 7, 8, 9]
    assert batch.position_ids.tolist() == [0, 1, 2, 0, 1]
    assert batch.scored.tolist() == [2, 4]
    assert batch.labels.tolist() == [-100, -100, 7, -100, 9]
    assert to_thd(batch).loss_mask.tolist() == [[0, 1, 0, 1, 0]]
    assert batch.features["twice"].tolist() == [10, 12, 14, 16, 18]
    assert (batch.lengths, batch.scored_lengths) == ((3, 2), (1, 1))


@pytest.mark.parametrize("examples", [[], [example([], [])], [example([1, 2], [1])]])
def test_examples_that_make_no_row_are_refused(examples):
    with pytest.raises(ValueError, match="tokens and a mask as long"):
        collate(examples)


@given(
    st.lists(st.lists(st.sampled_from([1, 256]), min_size=1, max_size=5), min_size=1, max_size=6)
)
def test_each_distinct_prefix_is_run_once(sequences):
    batch = collate([example(ids, [1] * len(ids)) for ids in sequences])
    prefixes = [tuple(ids[: n + 1]) for ids in sequences for n in range(len(ids))]
    distinct, source = batch.prefixes or [torch.arange(len(prefixes))] * 2
    assert len(distinct) == len(set(prefixes))
    assert [prefixes[token] for token in distinct[source]] == prefixes


@given(LENGTHS, st.integers(1, 3), st.integers(1, 2))
def test_each_context_parallel_rank_has_its_two_chunks_of_each_sequence(lengths, ranks, tp):
    torch.manual_seed(sum(lengths))
    examples = [Example(torch.randint(1, 99, (n,)), torch.rand(n) < 0.7) for n in lengths]
    batch, multiple = collate(examples), thd_length_multiple(ranks, tp)
    padded = torch.tensor([n + -n % multiple for n in lengths])
    for rank in range(ranks):

        def shard(parts, rank=rank):
            full = [F.pad(x, (0, n - len(x))) for x, n in zip(parts, padded.tolist(), strict=True)]
            if ranks > 1:
                full = [x.chunk(2 * ranks)[chunk] for x in full for chunk in (rank, -1 - rank)]
            return torch.cat(full)[None]

        thd = to_thd(batch, ranks, rank, tp)
        assert torch.equal(thd.input_ids, shard([e.input_ids for e in examples]))
        assert torch.equal(thd.position_ids, shard([torch.arange(n) for n in padded]))
        assert torch.equal(thd.loss_mask, shard([e.loss_mask[1:].float() for e in examples]))
        assert torch.equal(thd.labels, shard([(e.input_ids * e.loss_mask)[1:] for e in examples]))
        assert torch.equal(batch.input_ids[thd.source] * (thd.source >= 0), thd.input_ids)
        assert thd.input_ids.shape[1] % tp == 0
        params = thd.packed_seq_params
        assert params["cu_seqlens_q"].diff().tolist() == lengths
        assert torch.equal(params["cu_seqlens_kv_padded"].diff(), padded.int())
        assert params["max_seqlen_q"] == padded.max()
        assert params["pad_between_seqs"] == (padded.tolist() != lengths)


@given(LENGTHS, st.sampled_from([None, 1, 4]))
def test_packed_attention_equals_a_masked_square(lengths, window):
    torch.manual_seed(sum(lengths))
    q, k, v = (torch.randn(sum(lengths), heads, 8) for heads in (4, 2, 2))
    sequence = torch.repeat_interleave(torch.tensor(lengths))
    back = torch.arange(len(q))[:, None] - torch.arange(len(q))
    visible = (sequence[:, None] == sequence) & (back >= 0) & (back < (window or 99))
    scores = 0.3 * torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(2, 1))
    weights = scores.masked_fill(~visible, -torch.inf).softmax(-1)
    expected = torch.einsum("hqk,khd->qhd", weights, v.repeat_interleave(2, 1))
    torch.testing.assert_close(
        packed_attention(q, k, v, lengths, scale=0.3, window=window), expected
    )


@pytest.mark.parametrize("activation", [F.silu, F.gelu, lambda x: F.gelu(x, approximate="tanh")])
def test_recomputing_frees_a_gated_product_and_changes_no_gradient(activation):
    x, gate, up, down = (torch.randn(8, 8, requires_grad=True) for _ in range(4))
    made, inputs = [], {t.untyped_storage()._cdata for t in (x, gate, up, down)}

    class Storages(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            made.append(torch.multiprocessing.reductions.StorageWeakRef(result.untyped_storage()))
            return result

    def run():
        made.clear()
        with Storages():
            loss = ((activation(x @ gate) * (x @ up))[1:, 2:] @ down[2:]).sum()
        alive = len({ref.cdata for ref in made if not ref.expired()} - inputs)
        return alive, torch.autograd.grad(loss, (x, gate, up, down))

    alive, expected = run()
    with recomputing_pointwise():
        fewer, gradients = run()
    assert fewer == alive - 2
    torch.testing.assert_close(gradients, expected, atol=0, rtol=0)
