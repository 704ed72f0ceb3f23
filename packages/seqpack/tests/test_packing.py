import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from paceline.seqpack import Example, InputError, collate, plan


@given(st.lists(st.integers(1, 50), max_size=60))
def test_every_sequence_lands_once_and_no_two_bins_could_be_one(lengths):
    bins = plan(lengths, 50).bins()
    assert sorted(item for members in bins for item in members) == list(range(len(lengths)))
    loads = sorted(sum(lengths[item] for item in members) for members in bins)
    assert all(0 < load <= 50 for load in loads)
    assert len(loads) < 2 or loads[0] + loads[1] > 50


def test_a_sequence_over_the_capacity_is_refused_not_cut():
    with pytest.raises(InputError, match="Sequence 1 has 9 tokens"):
        plan([3, 9], 8)


def test_a_packed_row_restarts_positions_and_never_scores_a_first_token():
    def example(ids, mask):
        ids = torch.tensor(ids)
        return Example(ids, torch.tensor(mask, dtype=torch.bool), {"twice": 2 * ids})

    batch = collate([example([5, 6, 7], [0, 0, 1]), example([8, 9], [1, 1])])
    assert batch.input_ids.tolist() == [5, 6, 7, 8, 9]
    assert batch.position_ids.tolist() == [0, 1, 2, 0, 1]
    assert batch.scored.tolist() == [2, 4]
    assert batch.features["twice"].tolist() == [10, 12, 14, 16, 18]
    assert (batch.lengths, batch.scored_lengths) == ((3, 2), (1, 1))
