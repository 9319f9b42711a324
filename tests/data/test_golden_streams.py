"""The orders and states of steps, files and packed rows never change.

`python -m tests.data.test_golden_streams FILE` wrote each file. Each restart of a case goes on
from the stored state of the one before.
"""

import contextlib
import json
import random
import sys
import tempfile
from pathlib import Path

import pytest

import netwright as nw
from netwright.data import MixtureSampler, Packed, Shards
from tests.data.corpora import document, text_of, tokenize, write

GOLDEN = Path(__file__).parents[1] / "golden"


def files(names, suffix):
    """Write files whose bytes depend on no library's version, by relative paths."""
    for name in names:
        numbers = range(40 * (ord(name) - 97), 40 * (ord(name) - 96))
        write(Path(f"{name}.{suffix}"), [document(n, 1 + n % 7, 2000) for n in numbers])
    return Shards([f"{name}.{suffix}" for name in names], buffer=20)


def numbers(samples):
    return [int(text_of(sample).split()[0]) for sample in samples]


def firsts(rows):
    return [row["input_ids"][row["position_ids"] == 0].tolist() for row in rows]


def shards(names, **options):
    return nw.DataLoader(files(names, "txt"), 4, collate_fn=numbers, seed=1, **options)


def packed(names, micro_batches=None, **options):
    sources = {
        "lines": files(names, "jsonl"),
        "table": files("ef", "csv"),
        "read": Shards([400, 450], lambda n: (document(n + k, 3) for k in range(50)), buffer=20),
        "index": [document(500 + n, 1 + n % 5) for n in range(9)],
    }
    dataset = Packed(sources, tokenize, length=12, **options)
    size = 1 if micro_batches else 4
    return nw.DataLoader(dataset, size, collate_fn=firsts, seed=1, micro_batches=micro_batches)


def mixture():
    sampler = MixtureSampler([3, 25, 90], [2, 0.7, 1], 7, seed=1)
    return nw.DataLoader(range(118), 2, sampler=sampler, collate_fn=list, micro_batches=3)


def tars():
    return nw.DataLoader(files("ab", "tar"), 2, collate_fn=numbers, seed=1, micro_batches=3)


class Drawn:
    def __init__(self):
        self.rng, self.passes = random.Random(0), 0

    def __iter__(self):
        self.passes += 1
        return (self.rng.getrandbits(4) + self.passes for _ in range(10))


def third_party():
    return nw.DataLoader(range(99), 2, sampler=Drawn(), collate_fn=list, seed=1)


WEIGHTS = {"lines": 3, "table": 2, "read": 1, "index": 1}
CASES = {
    "steps": lambda: [mixture(), mixture()],
    "shards": lambda: [shards("bc"), shards("abc"), shards("abc", micro_batches=2)],
    "packed": lambda: [packed("bc"), packed("abc"), packed("abc", weights=WEIGHTS)],
    "whole documents": lambda: [packed("bc", weights=WEIGHTS, split=False) for _ in range(2)],
    "steps of tars": lambda: [tars(), tars()],
    "steps of rows": lambda: [packed("bc", 18, weights=WEIGHTS) for _ in range(2)],
    "third-party sampler": lambda: [third_party(), third_party()],
}
FILES = {"orders.json": [*CASES][:4], "steps.json": [*CASES][4:]}


def play(name, saved=None):
    record = []
    for number, loader in enumerate(CASES[name]()):
        if number:
            loader.load_state_dict((saved or record)[number - 1]["state"], amend=True)
        steps = [*map(list, loader.batches(9 * (number + 1)))]
        record.append({"steps": steps, "state": loader.state_dict()})
    return record


@pytest.mark.parametrize(("file", "name"), [(file, n) for file in FILES for n in FILES[file]])
def test_orders_and_states_are_the_stored_ones(file, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved = json.loads((GOLDEN / "v3/data" / file).read_text())[name]
    assert play(name, saved) == saved


def test_a_sum_of_shards_continues_from_release_0_2():
    saved = json.loads((GOLDEN / "v2/data/sum.json").read_text())
    first, second = (Shards([start], lambda n: range(n, n + 5), sizes=[5]) for start in (0, 5))
    loader = nw.DataLoader(first + second, 3, collate_fn=list)
    loader.load_state_dict(saved["state"])
    assert list(loader) == saved["next"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        lines = [f"{json.dumps(name)}: {json.dumps(play(name))}" for name in FILES[sys.argv[1]]]
    with (GOLDEN / "v3/data" / sys.argv[1]).open("x") as file:
        file.write("{\n" + ",\n".join(lines) + "\n}\n")
