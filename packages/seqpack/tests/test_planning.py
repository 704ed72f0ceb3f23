import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from paceline.seqpack import InputError, attention_cost, plan

LENGTHS = st.lists(st.integers(1, 48), min_size=1, max_size=120)


def decreasing(lengths, capacity, choose):
    """The loads of the bins, one sequence at a time."""
    loads = []
    for length in sorted(lengths, reverse=True):
        if fitting := [i for i, load in enumerate(loads) if load + length <= capacity]:
            loads[choose(fitting, loads)] += length
        else:
            loads.append(length)
    return loads


def best_fit(fitting, loads):
    return max(fitting, key=loads.__getitem__)


def loads_of(made, lengths):
    return np.bincount(made.bin_of, lengths, made.num_bins).astype(int).tolist()


@given(LENGTHS, st.integers(48, 200))
def test_the_strategies_equal_their_slow_forms_and_the_default_is_no_worse(lengths, capacity):
    best = decreasing(lengths, capacity, best_fit)
    assert sorted(loads_of(plan(lengths, capacity, strategy="best_fit"), lengths)) == sorted(best)
    first = decreasing(lengths, capacity, lambda fitting, _: fitting[0])
    assert loads_of(plan(lengths, capacity, strategy="first_fit"), lengths) == first
    assert plan(lengths, capacity).num_bins <= len(best)


@given(
    LENGTHS,
    st.integers(48, 200),
    st.fixed_dictionaries(
        {
            "length_multiple": st.sampled_from([1, 4, 16]),
            "bin_multiple": st.sampled_from([1, 2, 7]),
            "balance": st.booleans(),
        }
    ),
    st.sampled_from([{}, {"keep_order": True}, {"seed": 3}]),
)
def test_every_mix_of_options_gives_a_valid_plan(lengths, capacity, options, order):
    multiple, ranks = options["length_multiple"], options["bin_multiple"]
    fewest = plan(lengths, capacity, length_multiple=multiple, **order).num_bins
    assume(fewest + -fewest % ranks <= len(lengths))
    made = plan(lengths, capacity, **options, **order)
    padded = [length + -length % multiple for length in lengths]
    assert all(0 < load <= capacity for load in loads_of(made, padded))
    assert made.num_bins == len(made.bins()) == fewest + -fewest % ranks
    items = [item for members in made.bins() for item in members]
    assert (items if "keep_order" in order else sorted(items)) == list(range(len(lengths)))
    assert np.array_equal(made.bin_of, plan(np.array(lengths), capacity, **options, **order).bin_of)


@pytest.mark.parametrize(
    ("draw", "most_waste"),
    [
        (lambda random: random.lognormal(6, 1, 200_000), 0.0001),
        (lambda random: random.lognormal(7, 0.5, 200_000), 0.001),  # best fit: 0.0055
        (lambda random: random.integers(1024, 2049, 200_000), 0.08),  # best fit: 0.11
    ],
)
def test_many_lengths_come_close_to_the_lower_bound(draw, most_waste):
    lengths = np.clip(draw(np.random.default_rng(0)).astype(int), 1, 4096)
    made = plan(lengths, 4096)
    assert min(loads_of(made, lengths)) > 0
    assert max(loads_of(made, lengths)) <= 4096
    assert made.num_bins <= np.ceil(lengths.sum() / 4096 * (1 + most_waste))


@pytest.mark.parametrize("keep_order", [False, True])
def test_balancing_evens_out_the_bins_costs(keep_order):
    lengths = np.random.default_rng(0).lognormal(5, 0.7, 512).astype(int)

    def spread(**options):
        made = plan(lengths, 16384, bin_multiple=8, keep_order=keep_order, **options)
        costs = np.bincount(made.bin_of, 24576 * lengths + lengths**2)
        return costs.max() / costs.mean() - 1

    assert spread(balance=True) < (0.02 if keep_order else 0.001) < 0.1 < spread()


def test_ranks_get_equally_many_bins_of_nearly_equal_cost():
    lengths = np.clip(np.random.default_rng(0).lognormal(7, 1, 4000).astype(int), 1, 16384)
    made = plan(lengths, 16384, bin_multiple=64)
    ranks = made.ranks(lengths, 64)
    assert sorted(index for rank in ranks for index in rank) == list(range(made.num_bins))
    assert {len(rank) for rank in ranks} == {made.num_bins // 64}
    costs = np.bincount(made.bin_of, attention_cost(lengths))[np.array(ranks)].sum(1)
    assert costs.max() / costs.min() < 1.02
    with pytest.raises(InputError, match="bin_multiple=63"):
        made.ranks(lengths, 63)


def test_a_seed_changes_which_sequences_meet_but_not_the_number_of_bins():
    plans = [plan([2, 3] * 20, 5, seed=seed) for seed in (0, 1)]
    assert [made.num_bins for made in plans] == [20, 20]
    assert sorted(plans[0].bins()) != sorted(plans[1].bins())


@pytest.mark.parametrize(
    "convert",
    [tuple, torch.tensor, np.uint8, np.uint64, np.int32, lambda x: np.repeat(x, 2)[::2]],
)
def test_lengths_can_come_in_any_container(convert):
    assert plan(convert([200, 100, 250, 50]), 300).bins() == [[2, 3], [0, 1]]


def test_no_lengths_need_no_bins_and_a_huge_capacity_one():
    assert plan([], 8).bins() == []
    assert plan([3, 4], 2**70).bins() == [[0, 1]]


@pytest.mark.parametrize(
    ("lengths", "options", "cause"),
    [
        ([3, 9], {}, "Sequence 1 has 9 tokens"),
        ([3, 0], {}, "Sequence 1 has 0 tokens"),
        ([-2, 3], {}, "Sequence 0 has -2 tokens"),
        ([2**32 + 1], {}, "has 4294967297 tokens"),
        ([2.5], {}, "whole numbers"),
        ([[2], [3]], {}, "flat list"),
        ([[2], [3, 4]], {}, "flat list"),
        ([7], {"length_multiple": 3}, "padded to a multiple of 3"),
        ([3, 3], {"bin_multiple": 4}, "2 sequences cannot fill 4 bins"),
        ([3], {"capacity": 0}, "capacity must be"),
        ([3], {"capacity": 8.5}, "capacity must be"),
        ([3], {"strategy": "ffd"}, "no strategy"),
        ([3], {"keep_order": True, "seed": 1}, "keep_order"),
    ],
)
def test_bad_arguments_are_named(lengths, options, cause):
    with pytest.raises(InputError, match=cause):
        plan(lengths, **{"capacity": 8} | options)
