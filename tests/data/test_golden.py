"""Orders and states that are released never change. `python -m tests.data.test_golden` wrote them.

`orders.json` has, for each case, each restart's samples and its last state. `replays.json` has
states that the first release saved for third-party samplers.
"""

import itertools
import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch

import netwright as nw
from netwright.data import MixtureSampler, Shards, TokenBatchSampler
from netwright.data._internal import LengthGroupedSampler
from netwright.errors import StateError

pytestmark = [
    pytest.mark.usefixtures("inline_workers"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
]

FOLDER = Path(__file__).parents[1] / "golden/v2/data"
LENGTHS = [(n * n * 7919) % 97 + 100 * (n % 3 > 0) for n in range(200)]
SIZES = [9, 0, 31, 1, 14, 14, 60, 5]


def read(name):
    return (f"{name}/{n}/{random.getrandbits(4)}" for n in range(SIZES[int(name[-1])]))


def shards(batch_size, buffer=8, **options):
    dataset = Shards([f"part-{n}" for n in range(8)], read, sizes=SIZES, buffer=buffer)
    return nw.DataLoader(dataset, batch_size, collate_fn=list, seed=1, **options)


def many_shards(**options):
    sizes = np.arange(5000) % 7
    dataset = Shards(range(5000), lambda n: range(10 * n, 10 * n + n % 7), sizes=sizes)
    return nw.DataLoader(dataset, 3, collate_fn=list, seed=2**40, **options)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self):
        self.rng = np.random.Generator(np.random.SFC64(0))

    def __iter__(self):
        for n in range(40):
            parts = [n, 0.5], b"\xff", {"a", "b"}, torch.arange(3), np.ones(2**17, "u1"), None
            yield {"id": self.rng.bit_generator.random_raw() % 1000, "rest": parts, "é": "é"}


def ids(samples):
    return [sample["id"] for sample in samples]


# Each case is a run of restarts: what is built, and how many steps it takes.
CASES = {
    "shards": lambda: [(shards(30), 5), (shards(30), 2)],
    "shards in order": lambda: [(shards(4, shuffle=False, rank=1, world_size=2), 3)] * 2,
    "shards on changing topologies": lambda: [
        (shards(2, rank=1, world_size=2, num_workers=2), 3),
        (shards(3, buffer=20, rank=2, world_size=3), 2),
        (shards(3, buffer=20, rank=0, world_size=3), 2),
        (shards(5, num_workers=3), 4),
        (shards(4, rank=3, world_size=4), 5),
    ],
    "many shards": lambda: [(many_shards(rank=5, world_size=9), 2), (many_shards(), 2)],
    "mixture": lambda: [(MixtureSampler([3, 25, 9000], [2, 0.7, 1], 17, seed=1), 17)] * 3,
    "large mixture": lambda: [
        (MixtureSampler([10**9] * 9, range(9), 10**12, seed=1, rank=r, world_size=10**10), 4)
        for r in (0, 123_456_789)
    ],
    "tokens": lambda: [
        (TokenBatchSampler(LENGTHS, 500, seed=1, rank=world - 1, world_size=world), 5)
        for world in (1, 7, 2)
    ],
    "length groups": lambda: [
        (LengthGroupedSampler(LENGTHS, 4, seed=1, rank=1, world_size=world), 5) for world in (2, 3)
    ],
    "stream": lambda: [(nw.DataLoader(Stream(), 3, collate_fn=ids, seed=1), 2) for _ in range(2)],
}


def play(name, saved=None):
    """Return each restart's steps and last state. It starts from `saved`'s states, if given."""
    record = []
    for number, (source, steps) in enumerate(CASES[name]()):
        if number:
            source.load_state_dict((saved or record)[number - 1]["state"])
        else:
            if name == "mixture":  # which only a released state makes round alike in each epoch
                source.load_state_dict(saved[0]["state"] | {"position": 0})
            source.set_epoch(2)
        # A state from the last step of an epoch continues with an empty pass.
        taken = list(itertools.islice(source, steps)) or list(itertools.islice(source, steps))
        record.append({"steps": taken, "state": source.state_dict()})
    return record


@pytest.mark.parametrize("name", CASES)
def test_orders_and_states_are_the_released_ones(name):
    saved = json.loads((FOLDER / "orders.json").read_text())[name]
    played = play(name, saved)
    if name == "stream":  # the released digest is still checked, and a whole one stored
        for record, key in (played, "hash"), (saved, "digest"):
            for restart in record:
                del restart["state"]["bookmarks"][0][key]
    assert played == saved


def test_a_checksum_of_the_first_release_is_still_checked():
    def loader(order):
        return nw.DataLoader(range(9), 2, sampler=list(order), collate_fn=list)

    state = json.loads((FOLDER / "replays.json").read_text())["sampler"]
    (same := loader(range(9))).load_state_dict(state)
    assert list(same) == [[4, 5], [6, 7], [8]]
    (other := loader(range(8, -1, -1))).load_state_dict(state)
    with pytest.raises(StateError, match="did not repeat"):
        list(other)


def test_group_by_length_continues_from_the_first_release():
    saved = json.loads((FOLDER / "replays.json").read_text())["group_by_length"]
    sampler = LengthGroupedSampler(LENGTHS, 4, seed=0, rank=0, world_size=1)
    loader = nw.DataLoader(range(200), 2, sampler=sampler, collate_fn=list)
    loader.load_state_dict(saved["state"])
    assert [*loader, *loader] == saved["next"]


if __name__ == "__main__":
    with (FOLDER / "orders.json").open("x") as file:
        lines = [f"{json.dumps(name)}: {json.dumps(play(name))}" for name in CASES]
        file.write("{\n" + ",\n".join(lines) + "\n}\n")
