"""The samplers' orders, their sharding and their state."""

import itertools
import json
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from netwright.data import (
    MixtureSampler,
    RandomSampler,
    SequentialSampler,
    StreamSampler,
    WeightedSampler,
)
from netwright.errors import ArgumentError, StateError
from tests.processes import finish

KINDS = {
    "sequential": lambda size, **shard: SequentialSampler(size, **shard),
    "random": lambda size, **shard: RandomSampler(size, seed=3, **shard),
    "weighted": lambda size, **shard: WeightedSampler(range(1, 200), size, seed=3, **shard),
    "mixture": lambda size, **shard: MixtureSampler([3, 50], [2, 1], size, seed=3, **shard),
    "distinct": lambda size, **shard: WeightedSampler(
        range(1, 200), size, seed=3, replacement=False, **shard
    ),
}


@pytest.mark.parametrize("size", [0, 1, 2, 3, 4096, 4097, 65_537, 262_145])
def test_a_shuffle_is_a_permutation(size):
    assert sorted(RandomSampler(size, seed=1)) == list(range(size))


def test_small_sets_reach_all_orders_evenly():
    sampler = RandomSampler(4, seed=0)
    counts = Counter(tuple(sampler) for _ in range(12_000))
    assert len(counts) == 24
    assert sum((n - 500) ** 2 / 500 for n in counts.values()) < 50  # chi-squared, p = 0.001


@pytest.mark.parametrize("seed", range(3))
def test_neighbours_do_not_correlate(seed):
    order = np.array(RandomSampler(10**6, seed=seed).take(10**6))
    for other in (order[1:], np.arange(10**6 - 1)):
        assert abs(np.corrcoef(order[:-1], other)[0, 1]) < 0.005


@given(
    st.sampled_from(sorted(KINDS)),
    st.integers(1, 150),
    st.lists(st.tuples(st.integers(1, 5), st.integers(0, 9)), max_size=4),
)
def test_changing_the_world_size_loses_and_repeats_nothing(kind, size, stages):
    seen, state = [], KINDS[kind](size).state_dict()
    for world, count in [*stages, (3, size)]:
        ranks = [KINDS[kind](size, rank=r, world_size=world, pad=False) for r in range(world)]
        for sampler in ranks:
            sampler.load_state_dict(json.loads(json.dumps(state)))
        turns = itertools.zip_longest(*(sampler.take(count) for sampler in ranks))
        seen += [index for turn in turns for index in turn if index is not None]
        state = ranks[0].state_dict()
        assert all(sampler.state_dict() == state for sampler in ranks)
        assert len(json.dumps(state)) < 400
    assert seen == list(KINDS[kind](size))


def test_padding_evens_out_the_ranks():
    shares = [list(RandomSampler(10, seed=0, rank=r, world_size=4)) for r in range(4)]
    assert [len(share) for share in shares] == [3] * 4
    assert set(itertools.chain(*shares)) == set(range(10))


def test_resuming_deep_in_a_trillion():
    sampler = RandomSampler(10**12, seed=5)
    state = sampler.state_dict() | {"position": 10**12 - 6}
    sampler.load_state_dict(state)
    last = list(iter(sampler))
    sampler.load_state_dict(state | {"position": 10**12 - 3})
    assert sampler.take(9) == last[3:]
    assert len(set(last)) == 6


@pytest.mark.parametrize("replacement", [True, False])
def test_draws_follow_the_weights(replacement):
    sampler = WeightedSampler([1, 0, 3, 6], 1, seed=0, replacement=replacement)
    counts = np.bincount([next(iter(sampler)) for _ in range(4000)], minlength=4)
    np.testing.assert_allclose(counts / 4000, [0.1, 0, 0.3, 0.6], atol=0.025)
    assert counts[1] == 0


def test_more_weights_than_torch_takes():
    weights = np.zeros(2**24 + 2, np.float32)
    weights[-2:] = 1
    assert set(WeightedSampler(weights, 50, seed=0)) == {2**24, 2**24 + 1}


def test_inside_torchs_loader():
    def loader(sampler):
        return torch.utils.data.DataLoader(range(20), batch_size=4, sampler=sampler)

    first, second = RandomSampler(20, seed=1), RandomSampler(20, seed=1)
    head = list(itertools.islice(loader(first), 2))
    second.load_state_dict(first.state_dict())
    assert torch.cat([*head, *loader(second)]).tolist() == list(RandomSampler(20, seed=1))


def test_a_stream_sampler_counts():
    sampler = StreamSampler(5)
    assert (sampler.take(3), sampler.take(3), sampler.position) == ([0, 1, 2], [3, 4], 5)
    sampler.reset(2)
    assert list(sampler) == [0, 1]


@pytest.mark.parametrize(
    ("saved", "given", "message"),
    [
        (RandomSampler(10, seed=0), RandomSampler(11, seed=0), "10.*11"),
        (RandomSampler(10, seed=0), SequentialSampler(10), "Random.*Sequential"),
        (WeightedSampler([1, 2], 5, seed=0), WeightedSampler([1, 3], 5, seed=0), "2.*3"),
    ],
)
def test_another_samplers_state_is_refused_with_both_values(saved, given, message):
    with pytest.raises(StateError, match=message):
        given.load_state_dict(saved.state_dict())


@pytest.mark.parametrize("weights", [[], [0, 0], [1, -1], [1, float("nan")], [[1, 2]]])
def test_bad_weights_are_refused(weights):
    with pytest.raises(ArgumentError):
        WeightedSampler(weights, 1, seed=0)


def test_samplers_need_no_torch():
    code = (
        "import sys, netwright as nw; list(nw.data.RandomSampler(9, seed=0)); print(*sys.modules)"
    )
    modules = finish("-c", code, preload=None).split()
    assert "torch" not in modules
