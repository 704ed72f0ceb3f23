import pytest
import torch

from paceline.draft import DraftLossStats, DraftStepState, tag_draft_parameters


def stats(numerators, counts, weights=(1.0,)):
    return DraftLossStats(*map(torch.tensor, (numerators, counts, weights)))


def state_with(*counts):
    state = DraftStepState()
    for count in counts:
        state.accumulate(state.metric_payload(stats([2.0 * count], [count])))
    return state


def test_the_normalized_loss_is_the_weighted_mean_over_all_ranks():
    local = stats([6.0, 4.0], [3, 1], [1.0, 0.5])
    assert local.normalized(normalization_counts=torch.tensor([7, 2])) == pytest.approx(8 / 8)
    assert stats([0.0], [0]).normalized(normalization_counts=torch.tensor([0])) == 0
    with pytest.raises(ValueError, match="alike"):
        stats([1.0, 2.0], [1])


def test_a_state_is_inactive_until_its_first_payload():
    state, reference = DraftStepState(), torch.zeros(2, dtype=torch.float64)
    assert not state.active
    assert state.counts_for_reduction(reference).shape == (0,)
    with pytest.raises(RuntimeError, match="no draft payload"):
        _ = state.local_counts
    state = state_with(3, 5)
    reduced = state.counts_for_reduction(reference)
    torch.testing.assert_close(reduced, torch.tensor([8.0], dtype=torch.float64))
    reduced += 1  # as an all-reduce does
    assert (state.active, state.local_numerators.item(), state.local_counts.item()) == (True, 16, 8)
    with pytest.raises(RuntimeError, match="set_global_counts"):
        state.normalize_metric(1.0)


def test_a_payload_is_detached_and_has_one_bin_of_weight_one():
    live = DraftLossStats(torch.ones(1, requires_grad=True) * 2, torch.ones(1), torch.ones(1))
    assert not DraftStepState.metric_payload(live).stats.numerators.requires_grad
    for other in (stats([1.0], [1], [0.5]), stats([1.0, 1.0], [1, 1], [1.0, 1.0])):
        with pytest.raises(ValueError, match="one bin with weight 1"):
            DraftStepState().accumulate(DraftStepState.metric_payload(other))


@pytest.mark.parametrize(("total", "scale"), [(8, 0.125), (0, 0.0)])
def test_only_the_drafts_gradients_are_corrected(total, scale):
    state = state_with(total // 2)
    state.set_global_counts(torch.tensor([total]))
    assert state.normalize_metric(4.0) == state.normalize_metric(torch.tensor(4.0)) == 4 * scale
    policy, plain, megatron, unused = (torch.nn.Parameter(torch.zeros(2)) for _ in range(4))
    policy.grad, plain.grad, megatron.grad, megatron.main_grad = torch.ones(4, 2)
    tag_draft_parameters([plain, megatron, unused])
    for rank in ([policy], [policy, plain, megatron, unused]):
        state.correct_main_grads(rank, policy_normalization_count=torch.tensor(32))
    assert plain.grad.tolist() == megatron.main_grad.tolist() == [32 * scale] * 2
    assert policy.grad.tolist() == megatron.grad.tolist() == [1, 1]
