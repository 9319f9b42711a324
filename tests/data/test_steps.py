"""With `micro_batches`, every step has the same batches on any ranks and workers."""

import itertools
import json
import random

import numpy as np
import pytest
import torch

import netwright as nw
from netwright.errors import ArgumentError, StateError
from tests.data.datasets import Noisy, Stream, read_noisy

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def collate(samples):
    return [*(sample.tolist() for sample in samples), random.random()]


def shards(sizes, buffer):
    ends = itertools.accumulate(sizes)
    spans = [range(end - size, end) for end, size in zip(ends, sizes, strict=True)]
    return nw.data.Shards(spans, read_noisy, sizes=sizes, buffer=buffer)


SOURCES = {
    "in order": lambda: {"dataset": Noisy(23), "batch_size": 2},
    "shuffled": lambda: {"dataset": Noisy(23), "batch_size": 2, "shuffle": True},
    "drop_last": lambda: {"dataset": Noisy(23), "batch_size": 2, "drop_last": True},
    "weighted": lambda: {
        "dataset": Noisy(3),
        "sampler": nw.data.WeightedSampler([1, 2, 3], 11, seed=0),
    },
    "mixture": lambda: {
        "dataset": Noisy(9),
        "sampler": nw.data.MixtureSampler([2, 7], [1, 1], 11, seed=0),
    },
    "tokens": lambda: {
        "dataset": Noisy(20),
        "batch_sampler": nw.data.TokenBatchSampler(range(20), 25, seed=0),
    },
    "shards": lambda: {"dataset": shards([5, 0, 9, 1, 4, 4], 3), "batch_size": 2},
    "many shards": lambda: {"dataset": shards([1] * 47, 8), "batch_size": 2, "drop_last": True},
}


def advance(source, state, steps, world=1, workers=0):
    """Return each step's size, seed and batches from all ranks, and the state after them."""
    ranks, states = [], []
    for rank in range(world):
        torch.manual_seed(rank)
        options = {"rank": rank, "world_size": world, "num_workers": workers, **SOURCES[source]()}
        loader = nw.DataLoader(collate_fn=collate, micro_batches=5, **options)
        if state:
            loader.load_state_dict(json.loads(json.dumps(state)))
        ranks.append(list(loader.batches(steps)))
        states.append(loader.state_dict())
    assert states == states[:1] * world
    joined = []
    for parts in zip(*ranks, strict=True):
        ((size, seed),) = {(part.size, part._seed) for part in parts}
        joined.append((size, seed, [batch for part in parts for batch in part]))
        assert len(joined[-1][2]) == size
    return joined, states[0]


@pytest.mark.usefixtures("inline_workers")
@pytest.mark.parametrize("source", SOURCES)
def test_steps_are_the_same_however_the_topology_changes(source):
    expected, last = advance(source, None, 9)
    assert len({seed for _, seed, _ in expected}) == 9
    rng = random.Random(0)
    for _ in range(3):
        steps, state = [], None
        while len(steps) < 9:
            stop = min(9, len(steps) + rng.randint(1, 4))
            more, state = advance(source, state, stop, rng.randint(1, 5), rng.randint(0, 3))
            steps += more
        assert (steps, state) == (expected, last)


@pytest.mark.parametrize("source", ["shuffled", "shards"])
def test_real_workers_give_the_same_steps(source):
    assert advance(source, None, 4, world=2, workers=2) == advance(source, None, 4)


@pytest.mark.parametrize("source", ["shuffled", "shards"])
def test_an_epoch_has_each_sample_once_and_ends_with_a_shorter_step(source):
    steps, _ = advance(source, None, 3, world=4)
    assert [size for size, _, _ in steps] == [5, 5, 2]
    batches = [batch[:-1] for _, _, batches in steps for batch in batches]
    assert [len(batch) for batch in batches] == [2] * 11 + [1]
    assert len({tuple(sample) for batch in batches for sample in batch}) == 23
    assert len(nw.DataLoader(**SOURCES[source](), micro_batches=5, rank=3, world_size=4)) == 3


def test_micro_batches_are_the_batches_of_one_rank():
    plain = nw.DataLoader(Noisy(23), 2, shuffle=True, seed=0, collate_fn=collate)
    assert [batch for _, _, part in advance("shuffled", None, 3)[0] for batch in part] == [*plain]


def test_a_rank_reads_little_more_than_its_share_of_shards():
    def read(shard):
        for sample in range(20):
            reads.append(shard)
            yield sample

    dataset = nw.data.Shards(range(400), read, sizes=[20] * 400, buffer=50)
    for rank in range(4):
        reads = []
        list(nw.DataLoader(dataset, 7, micro_batches=8, rank=rank, world_size=4))
        assert len(reads) < 1.15 * 2000


class OwnNoise(Noisy):
    rng = None

    def __getitem__(self, index):
        self.rng = self.rng or np.random.default_rng(0)
        return self.rng.random()


def noisy_read():
    rng = random.Random(0)
    return nw.data.Shards([range(9)], lambda shard: (rng.random() for _ in shard), sizes=[9])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dataset": Stream()}, "from Stream"),
        ({"dataset": range(4), "sampler": [0, 1]}, "from list"),
        ({"dataset": range(4), "rank": 0, "world_size": 3}, "3 ranks for micro_batches=2"),
        ({"dataset": range(4), "micro_batches": 0}, "at least 1"),
        ({"dataset": OwnNoise(4)}, "dataset.rng changes"),
        ({"dataset": OwnNoise(4), "num_workers": 1}, "dataset.rng changes"),
        ({"dataset": noisy_read()}, "read.rng changes"),
    ],
)
def test_what_cannot_be_made_the_same_is_refused_by_the_first_step(options, message):
    with pytest.raises(ArgumentError, match=message):
        next(iter(nw.DataLoader(**{"micro_batches": 2} | options)))


def test_no_step_follows_one_that_raised():
    steps = iter(nw.DataLoader([1, 0, 1, 1], collate_fn=lambda x: 1 / x[0], micro_batches=2))
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            next(steps)


@pytest.mark.parametrize("dataset", [Noisy(23), shards([5, 9, 9], 4)], ids=["indexed", "shards"])
def test_other_micro_batches_need_amend_and_lose_nothing(dataset):
    first, second = (nw.DataLoader(dataset, 2, True, micro_batches=n) for n in (3, 2))
    steps = list(first.batches(1))
    with pytest.raises(StateError, match="micro_batches=3.*has 2"):
        second.load_state_dict(first.state_dict())
    second.load_state_dict(first.state_dict(), amend=True)
    samples = torch.cat([batch for step in [*steps, *second] for batch in step])
    assert len(samples) == len(samples.unique(dim=0)) == 23
