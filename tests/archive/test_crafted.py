"""Files with right checksums and wrong contents are refused at once, by verify as by load."""

import collections
import copy
import json
import random
import zlib

import numpy as np
import pytest
import torch
import xxhash

import netwright as nw
from netwright.archive._internal import Piece, Sharded, differences
from netwright.errors import ArchiveError, NetwrightError
from netwright.store._internal import Archive
from tests.archive.crafted import craft, sealed, unsealed
from tests.archive.test_registry import Config, Mode, Point
from tests.archive.test_values import VALUES
from tests.store.test_incremental import add_rows

ODD = [None, True, -1, 0, 1, 2, 7, 2**31, 2**62, -(2**70), 0.5, "", "O", "1e999999999", "V9999999"]
ODD += ["float32", "cpu:x", "tuple", "torch.Tensor", "list@2", [], [0], [1], [[1]], [-1], {}]
ODD += [[2**40, 2**40], [0, 0], {"data": 0}, {"hex": "zz"}]


def places(value):
    for key, child in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(child, dict | list):
            yield from places(child)


def mutated(value, rng):
    value = copy.deepcopy(value)
    owner, key = rng.choice(found := list(places(value)))
    other, other_key = rng.choice(found)
    match rng.randrange(6):
        case 0:
            del owner[key]
        case 1 | 2:
            owner[key] = copy.deepcopy(other[other_key])
        case 3 if isinstance(owner, dict):
            extra = ["dtype", "shape", "strides", "offset", "requires_grad", "conj", "attributes"]
            owner[rng.choice(extra)] = rng.choice(ODD)
        case _:
            owner[key] = rng.choice(ODD)
    return value


def outcome(action):
    try:
        action()
    except NetwrightError as error:
        return str(error)


def assert_verify_agrees_with_load(path):
    def verify():
        with Archive(str(path)) as archive:
            archive.verify()

    def look():
        with Archive(str(path)) as archive:
            whole = archive.select(None)
            assert list(archive.reader.rows(archive.reader.root))
            assert not list(differences(*whole, *whole))

    refusal = outcome(lambda: nw.load(path, device="cpu", unknown="keep"))
    assert outcome(verify) or not refusal, refusal
    outcome(lambda: nw.load(path, framework="numpy", mmap=True))
    outcome(look)
    return refusal is not None


def samples():
    weight = torch.nn.Parameter(torch.rand(3, 4))
    weight.note = {"owner": weight}
    yield from ([value] for value in VALUES if type(value) is not int)
    yield from 5 * [
        {"w": weight, "row": weight.detach()[1], "t": torch.rand(2, 3).T, 3: {weight: 1}},
        [torch.eye(2).to_sparse(), torch.rand(2, dtype=torch.complex64).conj(), torch.Size([1])],
        [torch.Generator(), torch.empty(2, device="meta"), torch.device("cpu"), torch.int8],
        [np.random.default_rng(0), np.random.RandomState(0)],
        collections.OrderedDict({Config(0.1, Point(1, (2,))): Mode.EVAL}),
    ]


@pytest.mark.parametrize("rounds", [5, pytest.param(200, marks=pytest.mark.soak)])
def test_any_mutation_of_a_table_loads_or_is_refused(path, rounds):
    rng, refused = random.Random(0), []
    for value in samples():
        nw.save(value, path)
        header, data = unsealed(path.read_bytes())
        table = json.loads(header["__metadata__"]["netwright.table"])
        for _ in range(rounds):
            header["__metadata__"]["netwright.table"] = json.dumps(mutated(table, rng))
            path.write_bytes(sealed(header, data))
            refused.append(assert_verify_agrees_with_load(path))
    assert 0.5 < np.mean(refused) < 0.95


def test_any_mutation_of_an_incremental_file_loads_or_is_refused(tmp_path):
    add_rows(tmp_path, 3)
    rng, refused = random.Random(0), []
    header, data = unsealed((path := max(tmp_path.iterdir())).read_bytes())
    start, stop = header["netwright.table"]["data_offsets"]
    manifest, table = zlib.decompress(data[start:stop]).split(b"\n")
    for entry in [*header.values()][1:]:  # the table goes last, so that its size can change
        if entry["data_offsets"][0] >= stop:
            entry["data_offsets"] = [offset - (stop - start) for offset in entry["data_offsets"]]
    data = data[:start] + data[stop:]
    for _ in range(150):
        new, entries = copy.deepcopy(header), json.loads(manifest)
        metadata = new["__metadata__"]
        if rng.random() < 0.5:
            patches = mutated(json.loads(metadata["netwright.patches"]), rng)
            metadata["netwright.patches"] = json.dumps(patches)
        else:
            entries = mutated(entries, rng)
        packed = zlib.compress(json.dumps(entries).encode() + b"\n" + table)
        offsets = [len(data), len(data) + len(packed)]
        new["netwright.table"] |= {"shape": [len(packed)], "data_offsets": offsets}
        digits = metadata["netwright.checksums"][:-16] + xxhash.xxh3_64_hexdigest(packed)
        metadata["netwright.checksums"] = digits
        path.write_bytes(sealed(new, data + packed))
        refused.append(assert_verify_agrees_with_load(path))
    assert 0.8 < np.mean(refused) < 1


def doubled(tag, levels, first=1):
    """Nodes that stand for a tree of 2**levels leaves."""
    return [*([tag, [[first + n + 1]] * 2] for n in range(levels)), [tag, []]]


def nested(tag, body, depth, first=0):
    return [*([tag, [*body, [first + n + 1]]] for n in range(depth)), ["tuple", []]]


HUGE = {"data": 0, "dtype": "int64", "shape": [1, 2**50], "strides": [0, 0]}
CASES = {
    "same hash": lambda: [["set", [n * (2**61 - 1) for n in range(60_000)]]],
    "keys expand": lambda: [["dict", [[1], 0]], *doubled("tuple", 80)],
    "keys expand to": lambda: [["frozenset", [[1]]], *doubled("slice", 80)],
    "key nested": lambda: [["Counter", [[1], 0]], *nested("tuple", [], 20_000, first=1)],
    "nested more than 500": lambda: nested("deque", [None], 20_000),
    "its parts repeat": lambda: [["numpy.SeedSequence", [[1]]], *doubled("list", 80)],
    "parts repeat or": lambda: [["torch.sparse", [[1]]], ["torch.Tensor", HUGE]],
    "repeat or nest": lambda: [["numpy.scalar", [[1], 0]], ["list", [[1]]]],
    "two integers": lambda: [["Fraction", ["1e999999999", 1]]],
    "bits at most": lambda: [["range", [0, [1], 3]], ["int", "f" * 100_000]],
    "is no": lambda: [["numpy.scalar", ["U500000000", 1]]],
    "Expected `int`": lambda: [["numpy.objects", [[1]]], ["tuple", ["text", 10**12]]],
    "immutable objects only": lambda: [["list", [[1]]], ["frozenset", [[2]]], ["tuple", [[1]]]],
    "impossible body": lambda: [["list", [[1], [2]]], *2 * [["bytes", {"data": 0}]]],
    "no such type": lambda: [["torch.Module", []]],
    "cannot require": lambda: [["torch.Tensor", {"data": 0, "requires_grad": True}]],
}


@pytest.mark.parametrize("message", CASES)
def test_what_would_hang_or_crash_is_refused(path, message):
    path.write_bytes(craft({"root": [0], "nodes": CASES[message](), "orders": {}}))
    with pytest.raises(ArchiveError, match=message):
        nw.load(path)
    assert assert_verify_agrees_with_load(path)


def test_what_would_not_load_is_not_saved(path):
    queue = collections.deque()
    for _ in range(600):
        queue = collections.deque([queue])
    with pytest.raises(ArchiveError, match=r'state\["queue"\] cannot be saved: it is nested'):
        nw.save({"queue": queue}, path)
    alike = range(0, 2000 * (2**61 - 1), 2**61 - 1)
    for value in set(alike), dict.fromkeys(alike), collections.Counter(alike):
        with pytest.raises(ArchiveError, match="cannot be saved: .*same hash"):
            nw.save(value, path)
    with pytest.raises(ArchiveError, match="cannot be saved: .*64 axes"):
        nw.save(torch.ones([1] * 70), path)


@pytest.mark.parametrize(
    ("offsets", "shape", "message"),
    [([0, 0], [4], "do not add up"), ([0, 3], [4], "outside"), ([0, 2], [2**60], "do not add up")],
)
def test_shards_must_fill_their_tensor(path, offsets, shape, message):
    path.mkdir()
    nw.save({"a": torch.ones(2)}, path / (file := "rank-00000-0.safetensors"))
    pieces = [Piece(file, "a", [offset], [2]) for offset in offsets]
    nw.save(Sharded("float32", shape, pieces), path / "index.safetensors")
    with pytest.raises(ArchiveError, match=message):
        nw.load(path)
    assert assert_verify_agrees_with_load(path)
