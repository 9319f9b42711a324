"""Inspect, verify, diff and convert on archives."""

import argparse
import collections

import numpy as np
import pytest
import torch

import netwright as nw
from netwright.archive._internal import read_pickle
from netwright.errors import ArchiveError
from tests.archive.test_registry import Config
from tests.archive.test_values import VALUES
from tests.compare import assert_same
from tests.store.runs import command


def test_inspect_shows_a_tree_and_prints_names_as_text(cli, path):
    weight = torch.ones(20, 50).bfloat16()
    state = {"model": {"[red]\x1b[2J": weight, "tied": weight}, "config": Config(0.1)}
    nw.save(state | {"losses": [0.5] * 999}, path)
    printed = cli("inspect", path).stdout
    assert "[red]\\x1b[2J" in printed
    assert "bfloat16 [20, 50]" in printed
    assert "2.0 kB" in printed
    assert len(printed.splitlines()) < 20
    items = {item["path"]: item for item in command("inspect", path, "--json")["items"]}
    assert items['state["config"].rate']["value"] == 0.1
    assert "same_as" in items['state["model"]["tied"]']


def test_verify_names_the_damage(cli, path):
    nw.save({"weight": torch.ones(99)}, path)
    assert "whole" in cli("verify", path).stdout
    path.write_bytes(path.read_bytes()[:-1] + b"\0")
    assert "'weight'" in cli("verify", path, status=1).stderr


def test_diff_gives_the_first_place_and_the_largest_difference(tmp_path):
    a, b = tmp_path / "a", tmp_path / "b"
    nan = torch.tensor([float("nan")])
    nw.save({"nan": nan, "step": 1, "w": torch.zeros(4), "v": torch.zeros(2), "old": 1}, a)
    nw.save({"nan": nan, "step": 90, "w": torch.eye(4)[0] / 4, "v": torch.ones(2) * 2, "old": 1}, b)
    assert "equal" in command("diff", a, a)
    assert "1 of 4 elements differ, by up to 0.25" in command("diff", a, b, status=1)
    report = command("diff", a, b, "--json", status=1)
    assert report["first"]["path"] == 'state["step"]'
    assert (report["largest"]["path"], report["largest"]["largest"]) == ('state["v"]', 2)


def test_diff_goes_by_a_sets_members_a_tensors_attributes_and_exact_integers(tmp_path):
    for name, members, count in ("a", [0, 8, 1], 2**60), ("b", [8, 0], 2**60 + 1):
        tensor = torch.tensor([count])
        tensor.owner = name
        nw.save({"seen": set(members), "count": tensor}, tmp_path / name)
    found = command("diff", tmp_path / "a", tmp_path / "b", "--json", status=1)["differences"]
    assert [(own["path"], own["largest"]) for own in found] == [
        ('state["seen"]{1}', None),
        ('state["count"]', 1),
        ('state["count"].__dict__["owner"]', None),
    ]


def test_diff_does_not_expand_what_the_file_stores_once(tmp_path):
    for name, values in ("a", np.eye(600, dtype="f")), ("b", np.eye(600, dtype="f")[::-1]):
        nw.save(np.broadcast_to(values, (10**7, 600, 600)), tmp_path / name)
    printed = command("diff", tmp_path / "a", tmp_path / "b", status=1)
    assert "12,000,000,000 of 3,600,000,000,000 elements differ" in printed


def test_convert_goes_both_ways(path, tmp_path):
    state = {"model": torch.nn.Linear(2, 2).state_dict(), "step": 3}
    torch.save(state, tmp_path / "in.pt")
    command("convert", tmp_path / "in.pt", "-o", path)
    command("convert", path, "-o", tmp_path / "out.pt")
    assert_same(nw.load(path), state)
    assert_same(torch.load(tmp_path / "out.pt"), state)


def test_a_pickle_is_converted_to_what_the_name_says(tmp_path):
    source, output = tmp_path / "in.pt", tmp_path / "out.pt"
    state = {"weight": torch.eye(2)}
    torch.save(state, source)
    source.chmod(0o600)
    command("convert", source, "-o", output)
    assert_same(torch.load(output), state)
    assert output.stat().st_mode == source.stat().st_mode


def test_a_pickle_may_hold_the_plain_types_that_archives_keep(path):
    unread = "title", "StringDType"  # nor has torch's reader an opcode for a huge int
    values = [v for v in VALUES if type(v) is not int and not any(u in repr(v) for u in unread)]
    nested = collections.defaultdict(list, a=collections.deque([(np.eye(2, 3).T,)]))
    torch.save([*values, argparse.Namespace(nested=nested), torch.__version__], path)
    with path.open("rb") as file:  # given a path, torch goes by its suffix
        assert_same(read_pickle(str(path)), torch.load(file, weights_only=False))


def test_a_pickle_may_hold_random_number_generators(path):
    generators = [np.random.default_rng(1), np.random.RandomState(2), torch.Generator()]
    generators += [np.random.Generator(np.random.MT19937(3))]
    torch.save(generators, path)
    for found, own in zip(read_pickle(str(path)), generators, strict=True):
        draws = [g.get_state() if type(g) is torch.Generator else g.random(3) for g in (found, own)]
        assert_same(*draws)


@pytest.mark.filterwarnings("ignore:`torch.jit.trace")
def test_torchscript_is_named(cli, path):
    torch.jit.trace(torch.nn.ReLU(), torch.ones(1)).save(path)
    assert "is a TorchScript module" in cli("verify", path, status=1).stderr


class Reduced:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (Reduced(print, ("ran",)), "holds print, which cannot be read without running code"),
        (Reduced(getattr, (int, "__subclasses__")), "holds getattr"),
        (Reduced(np.ndarray, ((1,), "O", b"pointers"), (1, 2)), "damaged|no file"),
    ],
)
def test_a_pickle_runs_no_code(path, value, message):
    torch.save(value, path)
    with pytest.raises(ArchiveError, match=message):
        read_pickle(str(path))
