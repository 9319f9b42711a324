"""`MixtureSampler` and `TokenBatchSampler`. What all samplers share is in test_samplers.py."""

import itertools

import numpy as np
import pytest
import torch

import netwright as nw
from netwright.data import MixtureSampler, TokenBatchSampler
from netwright.errors import ArgumentError, StateError

WEIGHTS = {
    "equal": np.ones(64),
    "one source": [0, 2.5],
    "one large": [200, *[1] * 200],
    "golden ratio": 1.618 ** np.arange(25),  # the deepest tree, where errors add up most
    "far apart": [1e300, 1e299, 1e-300],
    **{f"random {n}": np.random.default_rng(n).lognormal(0, 1.5, n) for n in (2, 3, 5, 11, 40)},
}


@pytest.mark.parametrize("weights", WEIGHTS.values(), ids=WEIGHTS)
def test_every_prefix_has_the_proportions(weights):
    sampler, count = MixtureSampler([7] * len(weights), weights, 5000, seed=1), len(weights)
    due = np.outer(np.arange(1, 5001), weights / np.sum(weights))
    for _ in range(2):
        sources = np.array(list(sampler)) // 7
        assert np.abs(np.cumsum(sources[:, None] == np.arange(count), 0) - due).max() < 2


@pytest.mark.parametrize("num_samples", [5, 24, 60, 301])
def test_a_source_repeats_nothing_before_it_is_used_up(num_samples):
    sizes = [1, 6, 17, 40, 0]
    sampler = MixtureSampler(sizes, [1, 2, 3, 4, 0], num_samples, seed=2)
    epochs = [list(sampler) for _ in range(1500 // num_samples)]
    for start, size in zip([0, 1, 7, 24], sizes, strict=False):
        for order in [*epochs, itertools.chain(*epochs)]:
            draws = [index for index in order if start <= index < start + size]
            laps = [tuple(draws[n : n + size]) for n in range(0, len(draws), size)]
            assert all(len(set(lap)) == len(lap) for lap in laps)
        assert len(set(laps)) >= (len(laps) if size > 6 else size - 1)


@pytest.mark.parametrize(
    ("weights", "per_epoch"), [([999, 1], 200), ([1] * 20, 50), ([5, 3, 9], 1)]
)
def test_shares_that_are_not_whole_even_out_over_epochs(weights, per_epoch):
    sampler = MixtureSampler([50] * len(weights), weights, per_epoch, seed=0)
    counts = np.zeros(len(weights))
    for epoch in range(1, 41):
        counts += np.bincount(np.array(list(sampler)) // 50, minlength=len(weights))
        assert np.abs(counts - np.divide(weights, sum(weights)) * per_epoch * epoch).max() < 1.5


def test_no_rank_is_left_with_one_source():
    for rank in range(4):
        sampler = MixtureSampler([9, 9], [3, 1], 4000, seed=0, rank=rank, world_size=4)
        assert 200 < sum(index >= 9 for index in sampler) < 300


def test_deep_in_sources_of_billions():
    sampler = MixtureSampler([10**9, 10**12], [1, 2], 10**15, seed=0)
    sampler.load_state_dict(sampler.state_dict() | {"epoch": 10**9, "position": 10**15 - 3000})
    indices = np.array(sampler.take(9999))
    assert len(set(indices)) == 3000
    assert abs((indices < 10**9).sum() - 1000) < 4
    assert 0.45 < indices[indices >= 10**9].mean() / 10**12 < 0.55


LENGTHS = {
    "log-normal": np.random.default_rng(0).lognormal(5, 1, 5000).astype(int).clip(1, 4096),
    "all distinct": torch.arange(3000, 4097),
    "with empty items": [0, 0, 4096, 1, 0],
    "none": [],
}


@pytest.mark.parametrize("lengths", LENGTHS.values(), ids=LENGTHS)
@pytest.mark.parametrize("max_tokens", [4096, 20_000])
def test_batches_fit_and_hold_every_item_once(lengths, max_tokens):
    sampler, lengths = TokenBatchSampler(lengths, max_tokens, seed=0), np.asarray(lengths)
    for _ in range(2):
        batches = list(sampler)
        assert len(batches) == len(sampler)
        assert sorted(itertools.chain(*batches)) == list(range(len(lengths)))
        costs = [len(batch) * lengths[batch].max() for batch in batches]
        assert max(costs, default=0) <= max_tokens
        if len(lengths) > 1000:
            assert 0.95 * sum(costs) < lengths.sum() > 0.7 * max_tokens * len(batches)


def test_each_epoch_has_other_batches_in_a_random_order():
    sampler = TokenBatchSampler(range(5000, 10_000), 50_000, seed=0)
    first, second = list(sampler), list(sampler)
    assert len({*map(frozenset, first)} & {*map(frozenset, second)}) < 0.05 * len(first)
    assert abs(np.corrcoef(list(map(max, first)), range(len(first)))[0, 1]) < 0.15


def test_token_batches_continue_on_other_ranks_in_the_loader():
    lengths, state, seen = LENGTHS["log-normal"][:400], None, []
    for world, steps in (2, 3), (3, 2), (1, 99):
        turns, start = [], state
        for rank in range(world):
            sampler = TokenBatchSampler(lengths, 4096, seed=0, rank=rank, world_size=world)
            loader = nw.DataLoader(range(400), batch_sampler=sampler, collate_fn=list)
            if start:
                loader.load_state_dict(start)
            turns.append(list(itertools.islice(loader, steps)))
            state = loader.state_dict()
        seen += itertools.chain(*zip(*turns, strict=True))
    stock = torch.utils.data.DataLoader(
        range(400), batch_sampler=TokenBatchSampler(lengths, 4096, seed=0), collate_fn=list
    )
    assert seen == list(stock)


@pytest.mark.parametrize(
    ("kind", "arguments", "message"),
    [
        (TokenBatchSampler, ([3, 9, 11, 12], 10), "Item 2 has length 11.*1 more"),
        (TokenBatchSampler, ([3, 2.5], 10), r"lengths\[1\] is 2.5"),
        (TokenBatchSampler, ([[1], [1, 2]], 10), "one integer for each item"),
        (TokenBatchSampler, ([1], 0), "max_tokens"),
        (MixtureSampler, ([3, 0], [1, 1], 5), "Source 1 is empty"),
        (MixtureSampler, ([3], [1, 1], 5), "1 sizes and 2 weights"),
        (MixtureSampler, ([3, 3], [1, -1], 5), r"weights\[1\]"),
        (MixtureSampler, ([2**60, 2**60], [1, 1], 5), "sum of sizes"),
    ],
)
def test_refusals(kind, arguments, message):
    with pytest.raises(ArgumentError, match=message):
        kind(*arguments, seed=0)


@pytest.mark.parametrize(
    ("kind", "saved", "given", "entry"),
    [
        (MixtureSampler, ([3, 4], [1, 1], 5), ([4, 3], [1, 1], 5), "sizes"),
        (MixtureSampler, ([3, 4], [1, 1], 5), ([3, 4], [1, 2], 5), "weights"),
        (TokenBatchSampler, ([1, 2], 5), ([2, 1], 5), "lengths"),
        (TokenBatchSampler, ([1, 2], 5), ([1, 2], 6), "max_tokens"),
    ],
)
def test_a_state_of_other_data_is_refused(kind, saved, given, entry):
    with pytest.raises(StateError, match=f"saved with {entry}"):
        kind(*given, seed=0).load_state_dict(kind(*saved, seed=0).state_dict())
