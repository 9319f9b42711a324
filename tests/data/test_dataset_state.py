"""What datasets keep for themselves resumes, and what cannot resume is never passed over."""

import dataclasses
import functools
import io
import itertools
import random
import types
from functools import partial

import numpy as np
import pandas
import PIL.Image
import pytest
import torch
from torch.utils import data

import netwright as nw
from netwright.errors import StateError
from tests.data import datasets as helpers
from tests.data.resuming import assert_resumes, run

pytestmark = [
    pytest.mark.filterwarnings("error::UserWarning"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
]


class Mapped(data.Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 10

    def __getitem__(self, index):
        return self.transform(index)


class Curriculum(Mapped):
    def __init__(self):
        self.seen = []

    def transform(self, index):
        self.seen.append(index)
        return sum(self.seen)

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


class Jitter:
    __slots__ = ("rngs",)

    def __init__(self):
        philox = np.random.Generator(np.random.Philox(1))
        self.rngs = {"python": random.Random(1), "old": np.random.RandomState(1), "new": philox}

    def __call__(self, index):
        python, old, new = self.rngs.values()
        return index + python.gauss() + old.standard_normal() + new.random()


class Lazy:
    rng = None

    def __call__(self, value):
        self.rng = self.rng or np.random.default_rng(3)
        return torch.tensor(value) + self.rng.random() + np.random.rand()


def closure():
    generator = torch.Generator().manual_seed(1)
    return lambda index: index + torch.rand((), generator=generator).item()


def seed_worker(number):
    data.get_worker_info().dataset.transform = partial(add, rng=np.random.default_rng(number))


def add(index, rng):
    return index + rng.random()


class Reshuffled(data.IterableDataset):
    def __init__(self):
        self.rng = random.Random(0)

    def __iter__(self):
        return iter(self.rng.sample(range(10), 10))


class Reordered(data.Sampler):
    def __init__(self, dataset):
        self.dataset, self.rng, self.passes = dataset, random.Random(0), 0

    def __iter__(self):
        self.passes += 1
        for _ in range(10):
            yield (self.rng.randrange(10) + self.passes) % 10


MODULE_RNG = JITTER = rng = None


def shifted(index):
    return index + sum(MODULE_RNG.random() for _ in range(2))


class Shared(Mapped):
    """Draws from a class attribute and a global variable. A new one is as in a new process."""

    def __init__(self):
        global MODULE_RNG
        Shared.rng, MODULE_RNG = random.Random(1), np.random.default_rng(2)

    def transform(self, index):
        return shifted(index) * self.rng.random()


class Elsewhere(Mapped):
    """Draws from a global transform, and from a variable of another module."""

    def __init__(self):
        global JITTER, rng
        JITTER, rng, helpers.rng = Jitter(), random.Random(2), random.Random(3)

    def transform(self, index):
        return JITTER(index) + helpers.shifted(index) * rng.random()


class Composed:
    def __init__(self, steps):
        self.steps = steps

    @classmethod
    def of(cls, step, _):
        return cls([step])

    def __call__(self, value):
        return functools.reduce(lambda value, step: step(value), self.steps, value)


def mixed():
    return data.ConcatDataset([data.Subset(Curriculum(), range(4)), Mapped(Jitter())])


WORKERS = {"num_workers": 2}
PERSISTENT = WORKERS | {"persistent_workers": True}
LOADERS = {
    "state_dict": lambda: nw.DataLoader(Curriculum(), 4, shuffle=True, seed=0),
    "nested": lambda: nw.DataLoader(mixed(), 4, shuffle=True, seed=0),
    "closure": lambda: nw.DataLoader(Mapped(closure()), batch_sampler=[[1, 2], [0], [3]]),
    "class and module": lambda: nw.DataLoader(Shared(), 4),
    "other modules": lambda: nw.DataLoader(Elsewhere(), 4),
    "sampler": lambda: nw.DataLoader(source := Mapped(Jitter()), 4, sampler=Reordered(source)),
    "made on first use": lambda: nw.DataLoader(Mapped(Lazy()), 4),
    "collate_fn": lambda: nw.DataLoader(range(10), 4, collate_fn=Lazy()),
    "shards": lambda: nw.DataLoader(
        nw.data.Shards([range(9)], iter, sizes=[9]), 4, collate_fn=Lazy(), seed=0
    ),
    "stream": lambda: nw.DataLoader(Reshuffled(), 4),
    "stream and collate_fn": lambda: nw.DataLoader(Reshuffled(), 4, collate_fn=Lazy()),
    "long list": lambda: nw.DataLoader(Mapped(Composed([abs] * 99 + [Jitter()])), 4),
    "deep": lambda: nw.DataLoader(Mapped(functools.reduce(Composed.of, range(9), Jitter())), 4),
    "workers": lambda: nw.DataLoader(mixed(), 5, shuffle=True, seed=0, **WORKERS),
    "persistent": lambda: nw.DataLoader(mixed(), 5, collate_fn=Lazy(), **PERSISTENT),
    "worker_init_fn": lambda: nw.DataLoader(Mapped(None), 4, worker_init_fn=seed_worker, **WORKERS),
    "persistent stream": lambda: nw.DataLoader(Reshuffled(), 6, **PERSISTENT),
}


@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
def test_a_datasets_own_state_resumes(make):
    assert_resumes(make, stride=4 if make().num_workers else 1)


@pytest.mark.parametrize("options", [{}, WORKERS, PERSISTENT], ids=["alone", "workers", "kept"])
def test_an_unbroken_run_is_torchs(options):
    ours, torchs = (kind(mixed(), 5, **options) for kind in (nw.DataLoader, data.DataLoader))
    torch.testing.assert_close([*ours, *ours], [*torchs, *torchs], rtol=0, atol=0)


def test_a_loop_may_reseed_the_dataset_at_each_epoch():
    def reseed(loader, epoch):
        loader.dataset.transform = partial(add, rng=np.random.default_rng(epoch))

    assert_resumes(lambda: nw.DataLoader(Mapped(None), 4), at_start=reseed)


@pytest.mark.parametrize("name", ["nested", "sampler", "stream", "persistent stream"])
def test_a_peek_leaves_the_dataset_as_it_was(name):
    events, states = run(LOADERS[name]())
    for done in 0, 2, 4:
        loader = LOADERS[name]()
        if done:
            loader.load_state_dict(states[done - 1])
        next(iter(loader), None)
        assert run(loader)[0] == events[done:]


def test_a_sampler_with_an_rng_of_its_own_gives_torchs_order_and_resumes_on_other_workers():
    def make(kind=nw.DataLoader, **options):
        return kind(range(10), 4, sampler=Reordered(None), **options)

    ours, torchs = make(), make(data.DataLoader)
    torch.testing.assert_close([*ours, *ours], [*torchs, *torchs])
    assert_resumes(lambda: make(num_workers=1), make)


@pytest.mark.parametrize("other", [{"num_workers": 1}, {"rank": 1, "world_size": 2}])
def test_another_topology_is_refused_if_the_state_was_used(other):
    state = run(nw.DataLoader(Mapped(Jitter()), 4))[1][0]
    loader = nw.DataLoader(Mapped(Jitter()), 4, **other)
    with pytest.raises(StateError, match=r"dataset.transform.rngs.*cannot continue exactly"):
        loader.load_state_dict(state)
    assert loader.state_dict()["position"] == 0
    loader.load_state_dict(state, exact=False)
    assert loader.state_dict()["position"] == 4

    unused = Mapped(float)
    unused.rng = random.Random(0)
    nw.DataLoader(unused, 4, **other).load_state_dict(run(nw.DataLoader(unused, 4))[1][0])


def test_the_state_goes_through_a_checkpoint(tmp_path):
    def train(folder, stop):
        loader = nw.DataLoader(data.ConcatDataset([mixed(), Mapped(closure())]), 5, True, seed=0)
        state = {"loader": loader, "seen": {"values": []}}
        with nw.Checkpointer(tmp_path / folder, state) as checkpoints:
            for batch in loader.batches(stop):
                state["seen"]["values"] += batch.tolist()
                checkpoints.step()
        return state["seen"]["values"]

    train("stopped", 3)
    assert train("stopped", 8) == train("whole", 8)


@dataclasses.dataclass(slots=True)
class Record:
    name: str
    source: object = dataclasses.field(default_factory=object)


SAMPLES = {
    "text": str,
    "tokens": lambda n: {"ids": [0, n], "words": {f"word {n}", "the"}},
    "label first": lambda n: (1, torch.full((2,), n)),
    "file": lambda n: io.BytesIO(b"%d" % n),
    "unprintable": lambda n: [10**5000, n],
    "bfloat16": lambda n: torch.full((2, 2), n, dtype=torch.bfloat16).T,
    "sparse": lambda n: torch.eye(12)[n].to_sparse(),
    "array": lambda n: (np.arange(9999) == 5000 + n, None),
    "large array": lambda n: np.arange(2**17) == 1 + n,
    "image": lambda n: PIL.Image.new("RGB", (300, 300), (0, n, 0)),
    "data frame": lambda n: pandas.DataFrame({"id": [n], "text": ["a"]}),
    "record": lambda n: Record(str(n)),
    "object": lambda n: types.SimpleNamespace(
        x=np.float32(n), _handle=random.SystemRandom().random()
    ),
}


class Listed(data.IterableDataset):
    def __init__(self, sample, order):
        self.sample, self.order = sample, order

    def __iter__(self):
        return map(self.sample, self.order)


@pytest.mark.parametrize(
    ("sample", "workers"), [*((f, 0) for f in SAMPLES.values()), (str, 1)], ids=[*SAMPLES, "worker"]
)
def test_a_replay_that_gives_other_samples_is_refused(sample, workers):
    def loader(order):
        return nw.DataLoader(Listed(sample, order), 2, collate_fn=len, num_workers=workers)

    first, same, other = loader(range(10)), loader(range(10)), loader([0, 7, *range(2, 10)])
    list(itertools.islice(first, 3))
    same.load_state_dict(first.state_dict())
    other.load_state_dict(first.state_dict())
    assert list(same) == [2, 2]
    batches = iter(other)
    for _ in range(2):
        with pytest.raises(StateError, match="Listed did not repeat the 6 items"):
            next(batches)


def test_a_sampler_of_other_keys_is_refused():
    def loader(keys):
        return nw.DataLoader(dict.fromkeys("abcd", 0), sampler=list(keys))

    other = loader("dcba")
    other.load_state_dict(run(loader("abcd"))[1][1])
    with pytest.raises(StateError, match="did not repeat"):
        list(other)
