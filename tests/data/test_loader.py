"""The loader resumes at any batch, on any number of workers and ranks."""

import itertools
import json
import random
from collections import Counter

import datasets
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import data

import netwright as nw
from netwright.errors import ArgumentError, StateError
from tests.data.datasets import Batched, Noisy, Stream, check_warm
from tests.data.resuming import assert_resumes, in_process_group, run

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.mark.parametrize(
    ("options", "stride"),
    [
        ({}, 1),
        ({"num_workers": 1}, 3),
        ({"num_workers": 3, "persistent_workers": True}, 3),
        ({"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "spawn"}, 99),
    ],
    ids=["alone", "worker", "persistent", "spawn"],
)
def test_every_step_resumes_with_other_workers(options, stride):
    assert_resumes(
        lambda: nw.DataLoader(Noisy(10), 4, shuffle=True, seed=1, num_workers=2),
        lambda: nw.DataLoader(Noisy(10), 4, shuffle=True, worker_init_fn=check_warm, **options),
        stride,
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda: nw.DataLoader(Batched(10), 4, shuffle=True, drop_last=True),
        lambda: nw.DataLoader(Noisy(3), None, shuffle=True),
        lambda: nw.DataLoader(Noisy(10), 4, collate_fn=lambda b: torch.stack(b) + torch.rand(1)),
        lambda: nw.DataLoader(Noisy(10), 4, sampler=data.RandomSampler(range(10))),
        lambda: nw.DataLoader(Noisy(10), 4, sampler=nw.data.WeightedSampler([1, 2], 9, seed=0)),
        lambda: nw.DataLoader(Noisy(10), batch_sampler=[[3, 1], [9], [0, 0, 2]]),
        lambda: nw.DataLoader(
            Noisy(9), 4, sampler=nw.data.MixtureSampler([2, 7], [1, 1], 9, seed=0)
        ),
        lambda: nw.DataLoader(
            Noisy(6), batch_sampler=nw.data.TokenBatchSampler(range(6), 7, seed=0)
        ),
        lambda: nw.DataLoader(Stream(), 4),
        lambda: nw.DataLoader(Stream(), 4, num_workers=2),
        lambda: nw.DataLoader(Stream(), 4, sampler=nw.data.StreamSampler(7)),
    ],
    ids=[
        "getitems",
        "unbatched",
        "collate",
        "third-party",
        "weighted",
        "batches",
        "mixture",
        "tokens",
        "stream",
        "streams",
        "counted",
    ],
)
def test_every_kind_of_source_resumes(make):
    assert_resumes(make, stride=3 if make().num_workers else 1)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_hugging_face_stream_resumes(tmp_path, workers):
    files = [tmp_path / f"{part}.jsonl" for part in range(2)]
    for part, file in enumerate(files):
        file.write_text("".join(json.dumps({"x": 7 * part + n}) + "\n" for n in range(7)))

    def make():
        stream = datasets.IterableDataset.from_json([*map(str, files)], cache_dir=str(tmp_path))
        return nw.DataLoader(stream, 3, num_workers=workers)

    events = assert_resumes(make, stride=2 + workers)
    first_epoch = [x for event in events if event[0] == 0 for x in event[2]]
    assert sorted(first_epoch) == list(range(14))


def test_a_stream_refuses_another_number_of_workers():
    state = run(nw.DataLoader(Stream(), 4, num_workers=2))[1][0]
    with pytest.raises(StateError, match="2.*1"):
        nw.DataLoader(Stream(), 4, num_workers=1).load_state_dict(state)


def test_the_callers_rngs_are_left_alone():
    def draws(between):
        torch.manual_seed(0), np.random.seed(0), random.seed(0), np.random.standard_normal()
        between()
        return torch.rand(1).item(), np.random.standard_normal(), random.random()

    loaders = [nw.DataLoader(Noisy(9), 2, shuffle=True, num_workers=n) for n in (0, 1)]
    assert draws(lambda: [list(loader) for loader in loaders]) == draws(lambda: None)


@given(
    st.integers(1, 60),
    st.lists(st.tuples(st.integers(1, 4), st.integers(1, 5), st.integers(1, 3)), max_size=3),
    st.booleans(),
)
def test_other_batch_and_world_sizes_lose_nothing(size, stages, pad):
    seen, state = Counter(), None
    for world, batch_size, steps in [*stages, (3, 2, size)]:
        counts, start = set(), state
        for rank in reversed(range(world)):
            shard = {"rank": rank, "world_size": world, "pad": pad}
            loader = nw.DataLoader(range(size), batch_size, shuffle=True, seed=0, **shard)
            if start:
                loader.load_state_dict(start)
            batches = list(itertools.islice(loader, steps))
            counts.add(len(batches))
            seen.update(index for batch in batches for index in batch.tolist())
            state = loader.state_dict()
        assert len(counts) == 1 or not pad
        if state["epoch"] or state["position"] == size:
            break
    assert set(seen) == set(range(size))
    assert seen.total() - size < (world if pad else 1)


@pytest.mark.parametrize("size", range(5, 14))
def test_ranks_agree_under_drop_last(size):
    loaders = [
        nw.DataLoader(range(size), 2, drop_last=True, rank=r, world_size=3) for r in range(3)
    ]
    assert len({n for loader in loaders for n in (len(loader), len(list(loader)))}) == 1


def test_a_peek_changes_nothing():
    events, states = run(nw.DataLoader(Noisy(10), 4, shuffle=True, seed=1))
    for done in range(len(states)):
        loader = nw.DataLoader(Noisy(10), 4, shuffle=True, seed=1)
        next(iter(loader))
        if done:
            loader.load_state_dict(states[done - 1])
            next(iter(loader), None)
        assert run(loader)[0] == events[done:]


def test_each_plain_pass_is_shuffled_anew_after_a_break():
    loader = nw.DataLoader(range(100), 10, shuffle=True)
    assert len({tuple(next(iter(loader)).tolist()) for _ in range(4)}) == 4


def test_batches_run_across_epochs():
    def make():
        return nw.DataLoader(range(10), 4, shuffle=True, seed=2)

    whole, first, second = [batch.tolist() for batch in make().batches(8)], make(), make()
    list(itertools.islice(first.batches(8), 3))
    second.load_state_dict(first.state_dict())
    assert len(whole) == 8
    assert [batch.tolist() for batch in second.batches(8)] == whole[3:]


def test_gathered_batches_are_torchs():
    dataset = data.TensorDataset(torch.randn(9, 3), torch.arange(9))
    subset = data.Subset(dataset, [8, -2, 3, 0, 1])
    torch.testing.assert_close(list(nw.DataLoader(subset, 2)), list(data.DataLoader(subset, 2)))


def test_refusals():
    with pytest.raises(StateError, match="10.*11"):
        nw.DataLoader(range(11)).load_state_dict(nw.DataLoader(range(10)).state_dict())
    with pytest.raises(StateError, match="Sequential.*Random"):
        nw.DataLoader(range(9), shuffle=True).load_state_dict(nw.DataLoader(range(9)).state_dict())
    with pytest.raises(ArgumentError, match="in_order"):
        nw.DataLoader(range(9), in_order=False)


@pytest.mark.parametrize(
    "damage", [{"epoch": -1}, {"position": "2"}, {"order": None}, {"dataset": {"main": {}}}]
)
def test_a_damaged_state_is_refused(damage):
    loader = nw.DataLoader(range(9))
    with pytest.raises(StateError, match=f"damaged.*{next(iter(damage))}"):
        loader.load_state_dict(loader.state_dict() | damage)


@pytest.mark.parametrize("dataset", [range(4), nw.data.Packed(["abcd"], str.encode, length=1)])
def test_a_collate_function_may_be_set_later(dataset):
    loader = nw.DataLoader(dataset, 2)
    loader.collate_fn = len
    assert list(loader) == [2, 2]


def stop(*_):
    return next(iter(()))


class Stops(data.Dataset):
    __len__, __getitem__ = lambda _: 4, stop


class NeverOpens(data.IterableDataset):
    __iter__ = stop


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (Stops(), {}),
        (Stops(), {"num_workers": 1}),
        (range(4), {"collate_fn": stop}),
        (range(4), {"worker_init_fn": stop, "num_workers": 1}),
        (Stream(), {"collate_fn": stop}),
        (NeverOpens(), {}),
        (nw.data.Shards(["a"], stop, sizes=[4]), {}),
        (nw.data.Shards(["ab"], iter, sizes=[2]), {"collate_fn": stop}),
    ],
)
def test_a_stop_iteration_from_the_users_code_ends_no_epoch(dataset, options):
    loader = nw.DataLoader(dataset, 2, **options)
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(loader)
    assert loader.state_dict()["epoch"] == 0


@pytest.mark.parametrize(
    "make",
    [
        lambda: {"sampler": nw.data.RandomSampler(8, seed=0)},
        lambda: {"sampler": nw.data.WeightedSampler([1] * 8, 8, seed=0, replacement=False)},
        lambda: {"sampler": nw.data.MixtureSampler([4, 4], [1, 1], 8, seed=0)},
        lambda: {"batch_sampler": nw.data.TokenBatchSampler([1] * 8, 2, seed=0)},
    ],
)
def test_a_sampler_of_ours_without_a_rank_gets_the_loaders(make):
    seen = []
    for rank in range(2):
        loader = nw.DataLoader(range(8), **make())  # before the group starts, as scripts often do
        with in_process_group(rank, 2):
            seen += torch.cat(list(loader)).tolist()
    assert sorted(seen) == list(range(8))


@pytest.mark.parametrize(
    "make",
    [
        lambda: nw.data.WeightedSampler([1, 2], 4, seed=0),
        lambda: data.DataLoader(range(4), sampler=nw.data.SequentialSampler(4)),
        lambda: nw.DataLoader(range(4), sampler=data.RandomSampler(range(4))),
    ],
)
def test_a_sampler_that_nothing_shards_is_refused_in_a_process_group(make):
    source = make()
    with in_process_group(1, 2), pytest.raises(ArgumentError, match="no rank.*world_size=1"):
        list(source)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nw.DataLoader(range(4), sampler=nw.data.SequentialSampler(4), world_size=1),
        lambda: nw.DataLoader(range(4), sampler=nw.data.SequentialSampler(4, world_size=1)),
        lambda: nw.DataLoader(range(4), sampler=data.RandomSampler(range(4)), world_size=1),
        lambda: nw.DataLoader(range(8), sampler=data.DistributedSampler(range(8), 2, 1)),
    ],
)
def test_a_sampler_is_left_as_it_is_where_the_user_said_so(make):
    with in_process_group(1, 2):
        assert len(list(make())) == 4


def numbers():
    return datasets.Dataset.from_dict({"x": range(17)}).to_iterable_dataset()


class PassesOn(data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows
        self.state_dict = rows.state_dict
        self.load_state_dict = rows.load_state_dict

    def __iter__(self):
        return iter(self.rows)


class ToldItsPlace(Stream):
    def state_dict(self, delivered):
        return {"delivered": delivered}

    load_state_dict = state_dict


def jitter(rows):
    return {"x": [x + np.random.rand() if x > 5 else float(x) for x in rows["x"]]}


@pytest.mark.parametrize(
    "make",
    [
        lambda: PassesOn(numbers().shuffle(seed=0, buffer_size=6)),
        lambda: numbers().map(jitter, batched=True, batch_size=5),
        lambda: PassesOn(numbers().map(jitter, batched=True, batch_size=5)),
        lambda: PassesOn(numbers()),
        ToldItsPlace,
    ],
    ids=["shuffle buffer", "batched map", "both wrapped", "wrapped", "arguments"],
)
def test_a_stream_resumes_though_loading_its_own_state_is_not_enough(make):
    assert_resumes(lambda: nw.DataLoader(make(), 4, seed=0))


@pytest.mark.parametrize(
    ("release", "make"),
    [
        ("4.8.5", lambda: numbers().map(dict)),
        ("5.0.1", lambda: numbers().filter(lambda row: row["x"] % 5)),
        ("5.0.0", numbers),
    ],
)
def test_a_release_of_datasets_whose_state_loses_samples_is_replayed(release, make, monkeypatch):
    load = datasets.IterableDataset.load_state_dict
    end = (ended := make(), [*ended])[0].state_dict()
    monkeypatch.setattr(datasets, "__version__", release)
    monkeypatch.setattr(
        datasets.IterableDataset, "load_state_dict", lambda s, x: load(s, x and end)
    )
    assert_resumes(lambda: nw.DataLoader(make(), 4))

    counted = nw.DataLoader(make(), 4, sampler=nw.data.StreamSampler(8))
    next(iter(counted))
    with pytest.raises(StateError, match=r"datasets>=5\.1"):
        counted.load_state_dict(counted.state_dict())


def test_a_batched_map_without_random_numbers_is_not_replayed():
    def make():
        stream = numbers().map(
            lambda rows: mapped.extend(rows["x"]) or rows, batched=True, batch_size=5
        )
        return nw.DataLoader(stream, 4)

    mapped, resumed = [], make()
    resumed.load_state_dict(run(make())[1][2])
    mapped.clear()
    assert len(list(resumed)) == 2
    assert mapped == list(range(10, 17))


@pytest.mark.parametrize("dataset", [range(40), nw.data.Shards([range(40)], iter)])
def test_ranks_that_drew_unequally_resume_on_no_other_number(dataset):
    ranks = [nw.DataLoader(dataset, None, rank=rank, world_size=2) for rank in range(2)]
    seen = [*itertools.islice(ranks[0], 5), *itertools.islice(ranks[1], 2)]
    states, loader = [rank.state_dict() for rank in ranks], nw.DataLoader(dataset, None)
    with pytest.raises(StateError, match="after 2 to 5 batches"):
        loader._resume(states[0], ranks=states, amended=False, exact=True)
    loader._resume(states[0], ranks=states, amended=False, exact=False)
    assert {*seen, *loader} == set(range(40))


def test_amend_takes_another_dataset_size_only_between_epochs():
    states = run(nw.DataLoader(range(6), 3, shuffle=True))[1]
    loader = nw.DataLoader(range(9), 3, shuffle=True)
    with pytest.raises(StateError, match="6.*9"):
        loader.load_state_dict(states[0], amend=True)
    loader.load_state_dict(states[2], amend=True)
    assert sorted(torch.cat(list(loader.batches(5))).tolist()) == list(range(9))


def test_the_last_batch_can_be_left_unread():
    loader = nw.DataLoader(Noisy(6), 3)
    for _ in loader.epochs(2):
        before = loader.state_dict()
        for _ in loader:
            with loader._unread():
                assert loader.state_dict() == before
            before = loader.state_dict()
    assert loader._drawn == 4
