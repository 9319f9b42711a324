"""Shards: every sample once, the same order after a resume, and nothing lost on a new topology."""

import itertools
import json
import random
import weakref
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import netwright as nw
from netwright.data import Shards
from netwright.errors import ArgumentError, StateError
from tests.data.datasets import noisy, read_noisy
from tests.data.resuming import assert_resumes, in_process_group, run

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def numbered(sizes, read=iter, **options):
    """Return shards whose samples are 0, 1, 2, ..."""
    ends = itertools.accumulate(sizes)
    shards = [range(end - size, end) for end, size in zip(ends, sizes, strict=True)]
    return Shards(shards, read, sizes=sizes, **options)


def advance(dataset, state, steps, world=1, **options):
    """Return each rank's next batches, and each rank's state after them."""
    batches, states = [], []
    for rank in range(world):
        options |= {"rank": rank, "world_size": world, "seed": 5, "collate_fn": list}
        loader = nw.DataLoader(dataset, **options)
        if state:
            loader.load_state_dict(json.loads(json.dumps(state)))
        batches.append(list(itertools.islice(loader, steps)))
        states.append(loader.state_dict())
    return batches, states


def flat(ranks):
    return [sample for batches in ranks for batch in batches for sample in batch]


def check_a_random_history(seed):
    """The model is the set of samples still due. Topologies change at random until it is empty."""
    rng = random.Random(seed)
    sizes = [rng.choice([0, 0, 1, 2, 7, 30, 150]) for _ in range(rng.choice([1, 3, 20]))] + [1]
    rng.shuffle(sizes)
    due, state, pad = set(range(sum(sizes))), None, rng.random() < 0.5
    fixed, options = {"pad": pad, "shuffle": rng.random() < 0.9}, None
    while due:
        if options is None or rng.random() < 0.7:
            options = fixed | {"world": rng.randint(1, 5), "batch_size": rng.randint(1, 6)}
            options["num_workers"] = rng.randint(0, 4)
            dataset, foreseen = numbered(sizes, buffer=rng.choice([1, 2, 9, 40, 1000])), None
        steps = rng.randint(1, 5)
        ahead, _ = advance(dataset, state, 10, **options)
        batches, states = advance(dataset, state, steps, **options)
        if foreseen is not None:  # the topology is the same, and so is the order
            assert [rank[:5] for rank in ahead] == foreseen
        foreseen, samples = [rank[steps : steps + 5] for rank in ahead], flat(batches)
        extra = Counter(samples) - Counter(due)
        due -= set(samples)
        assert extra.total() < (options["world"] if pad and not due else 1)
        assert all(len(batch) == options["batch_size"] for rank in batches for batch in rank[:-1])
        if pad or due:
            assert all(other == states[0] for other in states)
            assert len({tuple(map(len, rank)) for rank in batches}) == 1
        state = states[0]
        assert state["epoch"] == 0 or not due
    assert state["epoch"] == 1 or state["position"] == sum(sizes)


@pytest.mark.usefixtures("inline_workers")
@pytest.mark.parametrize("seeds", [range(5), pytest.param(range(5, 300), marks=pytest.mark.soak)])
def test_no_sample_is_lost_or_repeated_however_often_the_topology_changes(seeds):
    for seed in seeds:
        check_a_random_history(seed)


@pytest.mark.parametrize(
    ("options", "stride"),
    [
        ({"batch_size": 4}, 1),
        ({"batch_size": None}, 5),
        ({"batch_size": 2, "drop_last": True, "rank": 1, "world_size": 2}, 1),
        ({"batch_size": 3, "num_workers": 2, "persistent_workers": True}, 5),
    ],
    ids=["alone", "unbatched", "rank", "workers"],
)
def test_a_resume_has_the_same_order_and_augmentation(options, stride):
    def make():
        collate = options["batch_size"] and (lambda batch: torch.stack(batch) + torch.rand(()))
        dataset = numbered([5, 0, 9, 1, 4, 4], read_noisy, buffer=6)
        return nw.DataLoader(dataset, seed=1, collate_fn=collate, **options)

    assert_resumes(make, stride=stride)


def test_real_workers_change_in_number_and_read_for_themselves():
    def read(shard):
        worker = torch.utils.data.get_worker_info()
        return ((sample, worker.id) for sample in shard)

    dataset, state, seen = numbered([10] * 12, read, buffer=7), None, []
    for workers, steps in (2, 5), (3, 4), (1, 99):
        batches, (state,) = advance(dataset, state, steps, batch_size=4, num_workers=workers)
        assert {worker for _, worker in flat(batches)} == set(range(workers))
        seen += [sample for sample, _ in flat(batches)]
    assert sorted(seen) == list(range(120))


def test_a_sample_is_augmented_alike_on_any_topology_and_anew_each_epoch():
    dataset = numbered([5, 9, 4], read_noisy, buffer=3)
    alone, (state,) = advance(dataset, None, 99, batch_size=5)
    shared, later = advance(dataset, None, 99, 3, batch_size=2)[0], advance(dataset, state, 99)[0]
    first, second, third = ({tuple(x.tolist()) for x in flat(it)} for it in (alone, shared, later))
    assert first == second
    assert not first & third


def test_the_callers_rngs_are_left_alone():
    def draws(between):
        torch.manual_seed(0), np.random.seed(0), random.seed(0), np.random.standard_normal()
        between()
        return noisy(0).tolist()

    loader = nw.DataLoader(numbered([3, 4], read_noisy), 2, seed=0)
    assert draws(lambda: list(loader)) == draws(lambda: None)


def test_each_epoch_shuffles_shards_and_samples_unless_told_not_to():
    dataset = numbered([10] * 30, buffer=10)
    loader = nw.DataLoader(dataset, None)
    epochs = [np.array(list(loader)).reshape(30, 10) for _ in range(2)]
    for order in epochs:
        assert (np.ptp(order // 10, axis=1) == 0).all()
        assert len({tuple(row % 10) for row in order}) == 30
    assert (epochs[0][:, 0] // 10 != epochs[1][:, 0] // 10).mean() > 0.8
    assert list(nw.DataLoader(dataset, None, shuffle=False)) == list(dataset) == list(range(300))


def test_thousands_of_shards_are_each_read_once():
    assert sorted(flat(advance(numbered([1, 0, 2] * 800), None, 99, 2, batch_size=99)[0])) == list(
        range(2400)
    )


@pytest.mark.parametrize(("pad", "drop_last"), list(itertools.product([True, False], repeat=2)))
def test_ranks_come_from_the_process_group_and_len_is_their_batches(pad, drop_last):
    seen = []
    for rank in range(3):
        with in_process_group(rank, 3):
            loader = nw.DataLoader(numbered([9, 0, 14]), 4, pad=pad, drop_last=drop_last)
            batches = list(loader)
            assert len(batches) == len(loader)
            seen += torch.cat(batches).tolist()
    assert (len(set(seen)), len(seen)) == ((23, 24) if pad else (20, 20) if drop_last else (23, 23))


def test_a_worker_holds_its_buffer_and_reads_evenly():
    class Sample:
        pass

    alive, counts = weakref.WeakSet(), [0]

    def read(shard):
        for _ in shard:
            alive.add(sample := Sample())
            counts[-1] += 1
            assert len(alive) <= 50 + 8
            yield sample

    for _ in nw.DataLoader(numbered([70] * 6, read, buffer=50), 8, collate_fn=len):
        counts.append(0)
    assert max(counts[1:]) <= 2 * 8


@pytest.mark.usefixtures("inline_workers")
@pytest.mark.parametrize("sizes", [[100] * 40, [700] * 3, [1500, 0, *[20] * 50]])
def test_little_is_read_twice(sizes):
    def read(shard):
        for sample in shard:
            reads.append(sample)
            yield sample

    reads, options = [], {"world": 2, "batch_size": 10, "num_workers": 4}
    advance(numbered(sizes, read), None, 999, **options)
    assert len(reads) <= 1.5 * sum(sizes)


def test_a_late_resume_reads_only_the_shards_it_needs():
    def read(shard):
        opened.append(shard)
        return range(shard * 10**4, (shard + 1) * 10**4)

    opened = []
    loader = nw.DataLoader(Shards(range(10**5), read, sizes=[10**4] * 10**5), 1000)
    loader.load_state_dict(loader.state_dict() | {"position": 10**9 - 15_000})
    assert len(set(torch.cat(list(loader)).tolist())) == 15_000
    assert len(opened) == 2


def test_the_state_is_small_on_a_thousand_ranks_and_grows_by_one_row_a_change():
    dataset, state = Shards(range(5000), lambda _: range(1000), sizes=[1000] * 5000), None
    for world in [1024, 512] * 10:
        loader = nw.DataLoader(dataset, 2, rank=3, world_size=world)
        if state:
            loader.load_state_dict(state)
        next(iter(loader))
        state = loader.state_dict()
    assert len(json.dumps(state)) < 900


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ([3, 3, 2], r"2 samples for shard 1 \('b.tar'\).* is 3"),
        ([3, 1, 2], r"more than 1 samples for shard 1 \('b.tar'\)"),
        ([0, 0, 0], r"more than 0 samples for shard 0"),
        ([0, 2, 2], r"more than 0 samples for shard 0 \('a.tar'\)"),
    ],
)
@pytest.mark.parametrize("workers", [0, 1])
def test_a_shard_of_another_size_is_named(sizes, message, workers):
    contents = {"a.tar": "abc", "b.tar": "de", "c.tar": "fg"}
    dataset = Shards(list(contents), contents.get, sizes=sizes, buffer=2)
    with pytest.raises(ArgumentError, match=message):
        list(nw.DataLoader(dataset, 2, num_workers=workers))


def test_a_read_that_fails_once_costs_one_batch_and_names_its_shard():
    def read(shard):
        for sample in shard:
            if sample == 6 and failures:
                raise failures.pop()
            yield sample

    failures = [OSError("connection reset")]
    batches = iter(nw.DataLoader(numbered([4, 8], read), 3, shuffle=False))
    assert [next(batches).tolist() for _ in range(2)] == [[0, 1, 2], [3, 4, 5]]
    with pytest.raises(OSError, match="after 2 samples of shard 1"):
        next(batches)
    assert next(batches).tolist() == [9, 10, 11]


@pytest.mark.parametrize("workers", [0, 1])
def test_the_state_of_a_read_that_uses_its_own_rng_is_refused(workers):
    def state_of(read):
        return run(nw.DataLoader(numbered([3], read), num_workers=workers), 1)[1][0]

    rng = np.random.default_rng(0)
    loader = nw.DataLoader(numbered([3]))
    loader.load_state_dict(state_of(lambda shard: (x for x in shard if rng is not None)))
    state = state_of(lambda shard: (x + rng.random() for x in shard))
    with pytest.raises(StateError, match="read.rng is a random number generator.*exact=False"):
        loader.load_state_dict(state)
    loader.load_state_dict(state, exact=False)
    assert len(list(loader)) == 2


def test_a_state_fits_only_the_same_shards():
    def loader(names=("a", "b"), sizes=(2, 3), **options):
        return nw.DataLoader(Shards(names, lambda _: range(9), sizes=sizes), **options)

    state = loader().state_dict()
    loader([Path("a"), Path("b")], np.array([2, 3])).load_state_dict(state)
    for other in (
        loader(["a", "c"]),
        loader(["b", "a"]),
        loader(sizes=[3, 2]),
        loader(shuffle=False),
    ):
        with pytest.raises(StateError, match="saved with (shards|shuffle)"):
            other.load_state_dict(state)


@pytest.mark.parametrize(
    "stages", [[], [[1, 1, 1, 2, 5]], [[0, 0, 1, 2, 5]], [[0, 10**12, 1, 2, 5]], [[0, 1]], "x"]
)
def test_a_damaged_state_is_refused(stages):
    loader = nw.DataLoader(numbered([9, 9]), 2)
    state = run(loader)[1][2] | {"bookmarks": [{"stages": stages}]}
    with pytest.raises(StateError, match="damaged"):
        loader.load_state_dict(state)


def test_a_sum_of_shards_is_dealt_to_the_ranks():
    dataset = numbered([5, 4]) + Shards([9], lambda first: range(first, 20))
    assert list(nw.DataLoader(dataset, None)) == list(range(20))
    ranks = [nw.DataLoader(dataset, None, True, rank=rank, world_size=2) for rank in range(2)]
    assert sorted(itertools.chain(*ranks)) == list(range(20))


class Opaque:
    def __init__(self, first):
        self._first = first


def test_shards_that_look_alike_are_told_apart():
    def loader(firsts):
        return nw.DataLoader(Shards([*map(Opaque, firsts)], lambda it: [it._first], sizes=[1, 1]))

    loader([0, 1]).load_state_dict(loader([0, 1]).state_dict())
    with pytest.raises(StateError, match="saved with objects"):
        loader([1, 0]).load_state_dict(loader([0, 1]).state_dict())


@pytest.mark.parametrize("micro_batches", [None, 2])
def test_a_grown_shard_is_named_though_its_end_is_dropped(micro_batches):
    dataset = Shards(["abcdefghi"], iter, sizes=[7])
    with pytest.raises(ArgumentError, match="more than 7"):
        list(nw.DataLoader(dataset, 3, False, drop_last=True, micro_batches=micro_batches))


class Doubled(Shards):
    def __iter__(self):
        return (2 * sample for sample in super().__iter__())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (partial(Shards, {"a", "b"}, iter), "sorted"),
        (partial(Shards, [], iter, sizes=[]), "empty"),
        (partial(Shards, ["a"], "tar", sizes=[1]), "function"),
        (partial(Shards, ["a"], iter, sizes=[1, 2]), "1 shards and 2 sizes"),
        (partial(Shards, ["a"], iter, sizes=1000), "one integer for each shard"),
        (partial(Shards, ["a", "b"], iter, sizes=[1, -1]), r"sizes\[1\] is -1"),
        (partial(Shards, ["a", "b"], iter, sizes=[1, None]), r"sizes\[1\] must be an integer"),
        (partial(Shards, ["a"], iter, sizes=[1], buffer=0), "buffer"),
        (lambda: nw.DataLoader(Doubled(["a"], iter, sizes=[1])), "Doubled overrides"),
        (lambda: nw.DataLoader(numbered([1]), sampler=nw.data.StreamSampler(1)), "no sampler"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(ArgumentError, match=message):
        make()
