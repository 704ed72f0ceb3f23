import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.seqpack import (
    ModelFlag,
    get_flash_attention_kwargs,
    group_and_cat_tensors,
    is_gemma_model,
    pack_sequences,
    unpack_tensor,
)

ROWS = st.lists(st.lists(st.integers(1, 5), min_size=1, max_size=4), min_size=1, max_size=4)


def padded(rows):
    lengths = torch.tensor([length for row in rows for length in row])
    ids = torch.arange(1, len(lengths) * lengths.max() + 1).view(len(lengths), -1)
    return ids * (torch.arange(lengths.max()) < lengths[:, None]), lengths, list(map(len, rows))


@given(ROWS, st.sampled_from([0, 23]))
def test_packing_equals_a_loop_over_the_sequences(rows, least):
    ids, lengths, sizes = padded(rows)
    width = max(least, *map(sum, rows))
    tokens, positions = torch.full((len(rows), width), -1), torch.zeros(len(rows), width).long()
    mask, sequences = torch.zeros(len(rows), width, width, dtype=torch.bool), iter(ids)
    for r, row in enumerate(rows):
        for place, length in enumerate(row):
            span = slice(sum(row[:place]), sum(row[: place + 1]))
            tokens[r, span], positions[r, span] = next(sequences)[:length], torch.arange(length)
            mask[r, span, span] = torch.ones(length, length, dtype=torch.bool).tril()
    packed = pack_sequences(ids, lengths, sizes, -1, min_seq_len=least)
    torch.testing.assert_close(packed, (tokens, positions, mask))
    assert pack_sequences(ids, lengths, sizes, return_attention_mask=False)[2] is None
    parts = [sequence[:length] for sequence, length in zip(ids, lengths, strict=True)]
    assert torch.equal(group_and_cat_tensors(parts, sizes, -1, least), tokens)


@settings(max_examples=300)
@given(ROWS, st.sampled_from([0, 12]), st.sampled_from(["distinct", "repeating", "outputs"]))
def test_unpacking_undoes_packing_or_refuses_to_guess(rows, least, kind):
    ids, lengths, sizes = padded(rows)
    torch.manual_seed(int(ids.sum()))
    ids = ids * torch.randint(3, ids.shape) // ids.clamp(min=1) if kind == "repeating" else ids
    tokens = pack_sequences(ids, lengths, sizes, min_seq_len=least)[0]
    assert torch.equal(unpack_tensor(tokens, lengths, sizes), ids)
    tokens = torch.randn(tokens.shape) if kind == "outputs" else tokens
    try:
        assert torch.equal(unpack_tensor(tokens, lengths), unpack_tensor(tokens, lengths, sizes))
    except ValueError:
        assert len(rows) > 1
        assert kind != "distinct" or max(map(sum, rows)) > least - 2


def test_unpacking_keeps_trailing_dimensions_and_gradients():
    states = torch.randn(1, 6, 2, 3, requires_grad=True)
    unpacked = unpack_tensor(states, [2, 3])
    assert torch.equal(unpacked[1], states[0, 2:5])
    assert not unpacked[0, 2].any()
    unpacked.sum().backward()
    assert states.grad[0, :, 0, 0].tolist() == [1, 1, 1, 1, 1, 0]


def test_visible_padding_settles_the_rows_and_nothing_else_does():
    tokens = torch.tensor([[1, 2, 3, 4, 5, 6, -1, -1], [7, 8, 9, 9, 8, 7, 6, -1]])
    expected = [[1, 2, 0, 0], [3, 4, 5, 0], [6, 0, 0, 0], [7, 8, 9, 9], [8, 7, 0, 0]]
    assert unpack_tensor(tokens, [2, 3, 1, 4, 2]).tolist() == expected
    # The next sequence would fit in the padding, but the last row shows that it is not there.
    wider = torch.tensor([[1, 2, 3, 4, 5, 6, -1, -1, -1, -1], [7, 8, 9, 9, 8, 7, 6, 5, 4, 3]])
    assert unpack_tensor(wider, [2, 3, 1, 4, 2, 1, 3])[3].tolist() == [7, 8, 9, 9]
    with pytest.raises(ValueError, match="more than one way"):
        unpack_tensor(torch.zeros(2, 4), [2, 2, 1])
    with pytest.raises(ValueError, match="more than one way"):
        unpack_tensor(torch.randn(2, 6), [2, 2, 2, 4])
    with pytest.raises(ValueError, match="no way"):
        unpack_tensor(torch.randn(2, 8), [5, 4, 5])


def test_flash_attention_gets_int32_offsets_and_python_maxima():
    made = get_flash_attention_kwargs(torch.tensor([2, 5, 1]))
    for offsets in (made.cu_seqlens_q, made.cu_seqlens_k):
        torch.testing.assert_close(offsets, torch.tensor([0, 2, 7, 8], dtype=torch.int32))
    assert json.dumps([made.max_seqlen_q, made.max_seqlen_k]) == "[5, 5]"


@pytest.mark.parametrize(
    ("lengths", "sizes", "cause"),
    [
        ([2, -1], [2], "has -1"),
        ([2, 0], [2], "has 0"),
        ([2, 4], [2], "up to 4 tokens"),
        ([2, 2], [1], "adds up to 1"),
        ([2], [1], "cannot hold 1 sequences"),
    ],
)
def test_lengths_that_do_not_fit_are_refused(lengths, sizes, cause):
    with pytest.raises(ValueError, match=cause):
        pack_sequences(torch.ones(2, 3), torch.tensor(lengths), sizes)


@pytest.mark.parametrize(
    ("model_type", "expected"),
    [("gemma", True), ("gemma3_text", True), ("diffusion_gemma", True), ("own_kind", False)],
)
def test_gemma_is_known_by_its_config_and_no_code_is_run(tmp_path, model_type, expected):
    (tmp_path / "own.py").write_text("raise SystemExit")
    config = {"model_type": model_type, "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert is_gemma_model(str(tmp_path)) is expected
    assert [flag.matches(str(tmp_path)) for flag in ModelFlag] == [expected] * 2
