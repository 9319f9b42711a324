"""Users' types: fields, bytes, versions, and files opened without them."""

import dataclasses
import enum
from typing import NamedTuple

import numpy as np
import pytest

import netwright as nw
from netwright.errors import ArchiveError, ArgumentError
from tests.processes import finish


@nw.register_class(name="test.Config")
@dataclasses.dataclass(frozen=True, slots=True)
class Config:
    rate: float
    extra: object = None


@nw.register_class(name="test.Point")
class Point(NamedTuple):
    x: object
    y: object


@nw.register_class(name="test.Person")
class Person:
    def __init__(self, name):
        self.friends, self.name = set(), name

    def __hash__(self):
        return hash(self.name)


Mode = nw.register_class(enum.Enum("Mode", "TRAIN EVAL"), name="test.Mode")
Access = nw.register_class(enum.IntFlag("Access", "READ WRITE"), name="test.Access")
MISSING = type("Missing", (), {})()
nw.register_leaf(type(MISSING), name="test.M", to_bytes=lambda _: b"", from_bytes=lambda _: MISSING)


def test_classes_and_singletons(round_trip):
    singletons = [Mode.EVAL, Access.READ, Access(3), Access(0), MISSING]
    loaded = round_trip([Config(0.1, Point(1, [2])), *singletons])
    assert repr(loaded[0]) == "Config(rate=0.1, extra=Point(x=1, y=[2]))"
    assert all(a is b for a, b in zip(loaded[1:], singletons, strict=True))
    assert repr(round_trip(Access(9))) == repr(Access(9))  # no singleton in Python 3.11.2


def test_a_cycle_through_a_set_of_objects_that_hash_their_fields(round_trip):
    ann, bob = Person("ann"), Person("bob")
    ann.friends, bob.friends = {bob}, {ann, bob}
    loaded = round_trip(ann)
    (friend,) = loaded.friends
    assert friend.friends == {loaded, friend}
    assert loaded in friend.friends


def define(fields, **options):
    return nw.register_class(dataclasses.make_dataclass("Run", fields), name="test.Run", **options)


def test_versions(path):
    nw.save({"run": define(["lr"])(0.5)}, path)
    define(["rate"])
    with pytest.raises(ArchiveError, match=r'state\["run"\].*lacks Run.s fields \[.rate'):
        nw.load(path)
    define(["rate"], version=2)
    with pytest.raises(ArchiveError, match=r"version 1 .* version 2.*upgrade function"):
        nw.load(path)
    run = define(["rate"], version=2, upgrade=lambda fields, old: {"rate": fields["lr"] + old})
    assert nw.load(path) == {"run": run(1.5)}
    nw.save(run(2), path)
    define(["lr"])
    with pytest.raises(ArchiveError, match="newer code"):
        nw.load(path)


def test_a_leaf_is_upgraded(path):
    class Text(str):
        pass

    codec = {"name": "test.Text", "to_bytes": str.encode, "from_bytes": lambda b: Text(b.decode())}
    nw.register_leaf(Text, **codec)
    nw.save(Text("old"), path)
    nw.register_leaf(Text, **codec, version=3, upgrade=lambda data, old: b"%s %d" % (data, old))
    assert nw.load(path) == "old 1"


def test_a_process_without_the_types_refuses_them_or_keeps_them(path):
    nw.save({"config": Config(0.1, Point(np.ones(2), Mode.EVAL)), "step": 3}, path)
    before = path.read_bytes()
    code = """
import sys, netwright as nw
try:
    nw.load(sys.argv[1])
except nw.NetwrightError as error:
    print(error)
kept = nw.load(sys.argv[1], unknown="keep")
print(nw.load(sys.argv[1], key="step"), kept["config"].name, kept["config"].fields["rate"])
nw.save(kept, sys.argv[1])
"""
    refusal, rest = finish("-c", code, path, preload="base").splitlines()
    assert "state[\"config\"] cannot be loaded: its type, 'test.Config', is not reg" in refusal
    assert rest == "3 test.Config 0.1"
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("cls", "name", "message"),
    [
        (type("A", (), {}), "dict", "built-in"),
        (type("A", (), {}), "test.Config", "is taken by"),
        (Config, "test.Other", "already stored as 'test.Config'"),
        (type("A", (dict,), {}), "test.A", "outside its attributes"),
        (type("A", (), {}), "a@2", "without '@'"),
    ],
)
def test_bad_registrations(cls, name, message):
    with pytest.raises(ArgumentError, match=message):
        nw.register_class(cls, name=name)
