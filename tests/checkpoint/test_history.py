"""Forks, milestones, runs that went to NaN, and a run's directory as something to open."""

import json
import logging
import shutil
import threading
from contextlib import suppress

import pytest
import torch

import netwright as nw
from netwright.checkpoint._contents import _device_here
from netwright.cli import _archives
from netwright.errors import ArchiveError, ArgumentError, CheckpointError, FileError
from tests.checkpoint.test_checkpointer import count_to, names
from tests.compare import assert_same
from tests.processes import finish
from tests.store.test_incremental import flip


def train(folder, stop, *, dies=False, halves=False, spoiled=None, **options):
    """Return the state and the Checkpointer. A run that `dies` makes no last save."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(900, 8), torch.nn.Dropout(0.2))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
    state = {"model": model, "optimizer": optimizer, "best": {"loss": torch.tensor(torch.inf)}}
    with (
        suppress(KeyboardInterrupt),
        nw.Checkpointer(folder, state, **{"every": 2} | options) as run,
    ):
        if halves and run.forked:
            optimizer.param_groups[0]["lr"] /= 2
        while run.steps < stop:
            model(torch.randint(900, (4,))).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            if run.steps == spoiled:
                model[0].weight.data[5, 5] = torch.inf if spoiled % 2 else torch.nan
            run.step()
        if dies:
            raise KeyboardInterrupt
    return [model.state_dict(), optimizer.state_dict()], run


@pytest.mark.parametrize("incremental", [False, True])
@pytest.mark.parametrize("private", ["", "step-000000002.safetensors", None])
def test_a_fork_stays_as_private_as_its_source(tmp_path, private, incremental):
    train(tmp_path / "run", 2)
    usual = (tmp_path / "run/step-000000002.safetensors").stat().st_mode & 0o077
    if private is not None:
        (tmp_path / "run" / private).chmod(0o700)
    for stop in 10, 20:  # the second start no longer reads the source
        train(tmp_path / "fork", stop, start_from=tmp_path / "run", incremental=incremental, keep=1)
        modes = {file.stat().st_mode & 0o077 for file in (tmp_path / "fork").glob("step-*")}
        assert modes == {usual if private is None else 0}


def files(folder):
    return {path.name: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.iterdir()}


@pytest.mark.parametrize("incremental", [False, True])
def test_a_fork_that_changes_nothing_continues_bit_for_bit(tmp_path, incremental):
    options = {"keep": 1, "keep_every": 4, "incremental": incremental}
    expected, trunk = train(tmp_path / "trunk", 11, **options)
    assert {"step-000000004", "step-000000008", "step-000000011"} <= set(names(tmp_path / "trunk"))
    assert incremental or len(names(tmp_path / "trunk")) == 3
    before, source = files(tmp_path / "trunk"), tmp_path / "trunk/step-000000004.safetensors"
    found, fork = train(tmp_path / "fork", 11, start_from=source, **options)
    assert_same(found, expected)
    assert (trunk.forked, fork.forked, fork.resumed, fork.finished) == (False, True, True, False)
    assert files(tmp_path / "trunk") == before
    shutil.rmtree(tmp_path / "trunk")
    assert not train(tmp_path / "fork", 12, start_from=source, **options)[1].forked
    origin = nw.load(tmp_path / "fork", key="netwright")["origin"]
    assert origin == {"path": str(source), "step": 4, "reset": []}


def test_a_killed_fork_makes_its_change_once(tmp_path):
    train(tmp_path / "trunk", 4)
    options = {"start_from": tmp_path / "trunk", "halves": True, "reset": ["optimizer"]}
    expected, _ = train(tmp_path / "unbroken", 10, **options)
    forked = [train(tmp_path / "fork", stop, dies=True, **options)[1].forked for stop in (5, 7, 9)]
    found, _ = train(tmp_path / "fork", 10, **options)
    assert (forked, found[1]["param_groups"][0]["lr"]) == ([True, True, False], 0.05)
    assert_same(found, expected)


def test_reset_entries_stay_as_the_script_made_them(tmp_path):
    saved, _ = train(tmp_path / "trunk", 4)
    model = torch.nn.Sequential(torch.nn.Embedding(900, 8), torch.nn.Dropout(0.2))
    state = {"model": model, "optimizer": torch.optim.Adam(model.parameters()), "new": {"n": 1}}
    options = {"start_from": tmp_path / "trunk", "reset": ("optimizer", "new", "best")}
    with nw.Checkpointer(tmp_path / "fork", state, **options) as checkpoints:
        assert_same(model.state_dict(), saved[0])
        assert (checkpoints.steps, state["optimizer"].state, state["new"]) == (4, {}, {"n": 1})


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"start_from": "none"}, FileError, "start_from.*does not exist"),
        ({"start_from": "."}, CheckpointError, "no checkpoint of a step"),
        ({"start_from": "plain"}, CheckpointError, "did not write it"),
        ({"start_from": "fork"}, ArgumentError, "new directory"),
        ({"start_from": "fork/step-000000002.safetensors"}, ArgumentError, "new directory"),
        ({"start_from": "trunk", "reset": ["lug"]}, ArgumentError, "Did you mean 'log'"),
        ({"start_from": "trunk", "reset": "log"}, ArgumentError, "list of names"),
        ({"keep_every": 0}, ArgumentError, "keep_every"),
    ],
)
def test_refusals(tmp_path, monkeypatch, options, error, message):
    monkeypatch.chdir(tmp_path)
    count_to("trunk", 1)
    nw.save({"log": {}}, "plain")
    with pytest.raises(error, match=message):
        count_to("fork", 3, **options)
    assert not names(tmp_path / "fork")


@pytest.mark.parametrize(("incremental", "spoiled"), [(False, 4), (True, 5)])
def test_weights_that_are_not_finite_stop_a_run(tmp_path, incremental, spoiled):
    options = {"keep": 1, "incremental": incremental}
    with pytest.raises(CheckpointError, match="not finite.*0.weight.*step-000000004"):
        train(tmp_path / "run", 14, spoiled=spoiled, **options)
    with pytest.warns(UserWarning, match="not finite.*Resuming from step-000000004"):
        found, _ = train(tmp_path / "run", 14, **options)
    assert_same(found, train(tmp_path / "whole", 14)[0])


def test_a_run_that_accepts_them_keeps_the_last_finite_checkpoint(tmp_path):
    for stop in 9, 14:
        with pytest.warns(UserWarning, match="not finite.*0.weight.*step-000000004") as caught:
            train(tmp_path, stop, spoiled=4, keep=1, exact=False)
        assert len(caught) == 1
    assert names(tmp_path) == ["step-000000004", "step-000000014"]


def test_infinities_by_design_are_no_fault(tmp_path):
    model = torch.nn.Linear(2, 2).bfloat16()
    model.transitions = torch.nn.Parameter(torch.eye(3).log())
    model.register_buffer("mask", torch.full((3,), -torch.inf))
    model.weight.grad = torch.full_like(model.weight, torch.nan)
    with nw.Checkpointer(tmp_path, {"model": model}) as run:
        run.save()
        run.save("best")
        run.step()
        model.bias.data[0] = torch.nan
        assert nw.load(run.save("diverged"), key="model")["bias"][0].isnan()
        for name in None, "best":
            with pytest.raises(CheckpointError, match="model.bias"):
                run.save(name)
        model.bias.data[0] = 0
    assert nw.load(tmp_path / "best.safetensors", key="model")["bias"].isfinite().all()


def test_the_log_says_what_was_restored_saved_and_pruned(tmp_path, caplog):
    count_to(tmp_path, 2)
    with caplog.at_level(logging.INFO, "netwright"):
        count_to(tmp_path, 3, keep=1)
    old, new = (tmp_path / f"step-00000000{n}.safetensors" for n in (2, 3))
    restored, saved, pruned = caplog.messages
    assert (restored, pruned) == (f"restored {old} (step 2)", f"pruned {old}")
    assert saved.startswith(f"saved {new} ({new.stat().st_size} bytes, ")


WITHOUT_TORCH = """
import sys, netwright as nw
from netwright.cli._app import app
sys.modules["torch"] = None
run, out = sys.argv[1:]
for words in ["inspect", run], ["verify", run], ["convert", run, "-o", out], ["diff", run, out]:
    assert not app(words, standalone_mode=False)
print(nw.load(run, key="model", framework="numpy")["0.weight"].shape)
"""


def test_a_directory_opens_without_torch(tmp_path):
    train(tmp_path / "trunk", 2)
    saved, _ = train(run := tmp_path / "fork", 6, start_from=tmp_path / "trunk", incremental=True)
    before = files(run)
    printed = finish("-c", WITHOUT_TORCH, run, one := tmp_path / "one.safetensors", preload="base")
    for text in "step-000000002.safetensors (step 2)", "would use step-000000006", "(900, 8)":
        assert text in printed
    assert files(run) == before
    assert_same(nw.load(one, key="model"), saved[0])


def test_a_damaged_checkpoint_is_passed_over_and_left_alone(tmp_path, cli):
    train(tmp_path, 6)
    flip(tmp_path / "step-000000006.safetensors", -20_000)
    with pytest.warns(UserWarning, match="step-000000006.*damaged.*Reading step-000000004"):
        assert nw.load(tmp_path)["netwright"]["steps"] == 4
    report = json.loads(cli("inspect", tmp_path, "--json").stdout)
    assert report["restart"] == "step-000000004.safetensors"
    assert [row["step"] for row in report["checkpoints"]] == [2, 4, 6]
    assert report["checkpoints"][2]["error"]
    assert "1 of 3 checkpoints" in cli("verify", tmp_path, status=1).stderr
    assert len(names(tmp_path)) == 3
    blame = cli("diff", tmp_path, tmp_path / "step-000000006.safetensors", status=None).stderr
    assert "step-000000006.safetensors is damaged" in blame
    assert "Every checkpoint" not in blame


@pytest.mark.parametrize("incremental", [False, True])
def test_a_live_run_is_read_while_it_prunes(tmp_path, incremental):
    table, done = torch.zeros(400, 16), threading.Event()

    def run():
        while not done.is_set():
            table[checkpoints.steps * 40 % 400 :][:40] += 1
            checkpoints.step()

    options = {"every": 1, "keep": 1 + incremental, "incremental": incremental}
    with nw.Checkpointer(folder := tmp_path / "run", {"table": table}, **options) as checkpoints:
        checkpoints.save()
        (thread := threading.Thread(target=run)).start()
        try:
            while checkpoints.steps < 30 and thread.is_alive():
                found = nw.load(folder)
                assert found["table"].sum() == found["netwright"]["steps"] * 40 * 16
                _archives.inspect(str(folder), as_json=False, find=None, plot=None)
                _archives.verify(str(folder))
                _archives.convert(
                    str(folder), str(tmp_path / "a.safetensors"), from_pickle=False, key=None
                )
        finally:
            done.set()
            thread.join()


class Broken:
    failure = None


def revive(_):
    if Broken.failure:
        Broken.failure()
    return Broken()


nw.register_leaf(Broken, name="test.Broken", to_bytes=lambda _: b"", from_bytes=revive)


@pytest.mark.parametrize("cause", ["KeyError", "another damaged file", "a missing file"])
def test_the_users_own_error_rolls_nothing_back(tmp_path, monkeypatch, cause):
    (other := tmp_path / "other").write_bytes(b"not an archive")
    failures = {
        "KeyError": lambda: {}[1],
        "another damaged file": lambda: nw.load(other),
        "a missing file": lambda: nw.load(tmp_path / "none"),
    }
    with nw.Checkpointer(run := tmp_path / "run", {"log": (log := {})}, every=1) as checkpoints:
        checkpoints.step()
        log["item"] = Broken()
        checkpoints.step()
    monkeypatch.setattr(Broken, "failure", failures[cause])
    for action in lambda: count_to(run, 3), lambda: nw.load(run):
        with pytest.raises(ArchiveError, match=r'\["item"\] cannot be loaded'):
            action()
    assert names(run) == ["step-000000001", "step-000000002"]


@pytest.mark.parametrize(
    ("used", "has_ranks", "saved", "expected"),
    [
        (["cuda:3", "cpu"], True, "cuda:0", "cuda:3"),
        (["cuda:2", "cuda:3"], True, "cuda:3", "cuda:3"),
        (["cuda:0"], False, "cuda:1", "cuda:1"),
        (["cuda:3"], True, "cpu", "cpu"),
    ],
)
def test_another_ranks_tensor_comes_to_this_ranks_device(used, has_ranks, saved, expected):
    assert _device_here(set(map(torch.device, used)), has_ranks, saved) == expected
