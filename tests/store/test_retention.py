"""What a run keeps, what it lists, and that the cost of a save does not grow with either."""

import math
import os
import random
import shutil
import sys
import threading
from datetime import UTC, datetime

import numpy as np
import pytest

import netwright as nw
from netwright.errors import ArgumentError, FileError
from netwright.store._internal import Retention
from tests.processes import finish
from tests.store.runs import command, running


def steps(folder):
    return [checkpoint.step for checkpoint in nw.checkpoints(folder)]


@pytest.mark.parametrize("seed", range(8))
def test_any_history_keeps_the_newest_the_milestones_and_the_best(tmp_path, seed):
    rng, incremental, mode = random.Random(seed), seed % 2 == 1, ["min", "max"][seed // 2 % 2]
    keep, every, count = rng.choice([1, 3]), rng.choice([None, 7]), rng.choice([1, 3])
    table, tables, losses = np.zeros((600, 8)), {}, {}
    options = {"keep": keep, "every": every, "best": ("loss", mode, count)}
    for _ in range(4):
        with running(tmp_path, incremental=incremental, **options) as save:
            for step in range(len(tables) + 1, len(tables) + rng.randrange(2, 10)):
                table[rng.sample(range(600), rng.choice([5, 150]))] += 1
                tables[step] = table.copy()
                loss = rng.choice([None, math.nan, 0.5, rng.random(), rng.random()])
                save(step, {"table": table}, metrics={} if loss is None else {"loss": loss})
                if loss is not None and not math.isnan(loss):
                    losses[step] = loss if mode == "min" else -loss
                expected = {*[*tables][-keep:], *sorted(losses, key=losses.get)[:count]}
                expected |= {step for step in tables if every and step % every == 0}
                found = {checkpoint.name: checkpoint for checkpoint in nw.checkpoints(tmp_path)}
                bases = {found[own.base].step for own in found.values() if own.base}
                assert {own.step for own in found.values()} == expected | bases
    for checkpoint in found.values():
        np.testing.assert_array_equal(nw.load(checkpoint.path)["table"], tables[checkpoint.step])


@pytest.mark.parametrize("incremental", [False, True])
def test_a_step_that_is_saved_again_never_costs_the_better_checkpoint(tmp_path, incremental):
    options = {"keep": 1, "best": ("loss", "min", 1), "incremental": incremental}
    with running(tmp_path, **options) as save:
        save(1, {"w": np.zeros(9000), "netwright.rng": np.zeros(2)}, metrics={"loss": 2})
        save(2, {"w": np.eye(9000, 1), "netwright.rng": np.zeros(2)}, metrics={"loss": 1})
        save(2, {"w": np.eye(9000, 1), "netwright.rng": np.ones(2)}, finished=True)
    assert [own.metrics for own in nw.checkpoints(tmp_path) if own.step == 2] == [{"loss": 1}]
    with running(tmp_path, **options) as save:
        for loss in 3, 4:
            save(2, {"w": np.full(9000, loss)}, metrics={"loss": loss})
            assert nw.load(tmp_path)["w"][0] == loss
        save(3, {"w": np.full(9000, 5)}, metrics={"loss": 5})
    best, newest = nw.checkpoints(tmp_path)
    assert (best.step, best.metrics, newest.step) == (2, {"loss": 1}, 3)
    assert nw.load(best.path)["w"].sum() == 1


def test_weights_that_are_not_finite_are_never_best(tmp_path):
    with running(tmp_path, keep=1, best=("loss", "min", 1)) as save:
        for step, loss in enumerate([2, 0, 3]):
            save(step, {}, metrics={"loss": loss}, non_finite="w" if step == 1 else None)
    assert steps(tmp_path) == [0, 2]


@pytest.mark.parametrize("name", ["best.safetensors", "epoch 3.pt"])
@pytest.mark.parametrize("restarts", [False, True])
def test_pruning_spares_what_a_copy_needs_until_the_copy_goes(tmp_path, name, restarts):
    table = np.zeros((2000, 8))

    def go_on(save, steps):
        for step in steps:
            table[: 9 if step < 3 else None] += 1
            save(step, {"table": table})

    with running(tmp_path, keep=1, incremental=True) as save:
        go_on(save, [0, 1, 2])
        shutil.copy(nw.checkpoints(tmp_path)[-1].path, tmp_path / name)
        go_on(save, [] if restarts else [3])
    with running(tmp_path, keep=1) as save:
        go_on(save, [4, 5])
        assert nw.load(tmp_path / name)["table"].sum() == 3 * 9 * 8
        (tmp_path / name).unlink()
        go_on(save, [6])
    assert steps(tmp_path) == [6]


@pytest.mark.parametrize(("kind", "incremental"), [("steps", 0), ("steps", 1), ("trainer", 0)])
def test_pruning_spares_what_a_link_leads_to_until_the_link_goes(tmp_path, kind, incremental):
    table, link = np.zeros((2000, 8)), tmp_path / "best.safetensors"
    files = {"notes.txt": b"kept"} if kind == "trainer" else None
    with running(tmp_path, kind, keep=1, incremental=incremental) as save:
        for step in range(6):
            table[: 9 if step < 3 else None] += 1
            name = os.path.basename(save(step, {"table": table}, files=files))
            if step == 2:
                link.symlink_to(f"{name}/notes.txt" if files else name)
        assert link.read_bytes() == b"kept" if files else nw.load(link)["table"].sum() == 3 * 9 * 8
        link.unlink()
        save(6, {"table": table + 1}, files=files)
    assert steps(tmp_path) == [6]


@pytest.mark.parametrize(
    "retention", [{"keep": None}, {"keep": 1000}, {"keep": 2, "every": 1, "best": ("x", "min", 2)}]
)
def test_a_save_runs_as_many_lines_however_many_are_kept(tmp_path, retention):
    lines = []

    def count(frame, event, _):
        lines.append(event)
        return count if "netwright/store" in frame.f_code.co_filename else None

    with running(tmp_path, keep=None) as save:
        first = save(0, {}, metrics={"x": 0.0})
    counts = []
    for kept in 20, 200:
        for step in range(1, kept):
            shutil.copy(first, first.replace("000000000", f"{step:09d}"))
        before = sys.gettrace()
        threading.settrace(count)
        try:
            with running(tmp_path, **retention) as save:
                save(kept, {}, metrics={"x": 1.0})
                lines.clear()
                save(kept + 1, {}, metrics={"x": 1.0})
                counts.append(lines.count("line"))
        finally:
            threading.settrace(before)
    assert 0 < counts[1] < 1.1 * counts[0]


@pytest.mark.parametrize(
    "best", [("loss", "least", 1), ("loss", "min", 0), "loss", ("loss", "min")]
)
def test_a_wrong_keep_best_is_refused(best):
    with pytest.raises(ArgumentError, match="keep_best"):
        Retention(best=best)


def test_the_listing_reads_headers_only_and_needs_no_torch(tmp_path):
    with running(tmp_path, keep=None) as save:
        paths = [save(step, {"w": np.zeros(9000)}, metrics={"a": step / 2}) for step in (9, 10, 11)]
        save(11, {}, name="best.safetensors")
    for path, place in (paths[0], -1), (paths[1], 100):
        with open(path, "r+b") as file:
            file.seek(place, os.SEEK_END if place < 0 else os.SEEK_SET)
            file.write(b"\x01")
    with pytest.warns(UserWarning, match="step-000000010.safetensors is damaged"):
        old, new = nw.checkpoints(tmp_path)
    assert (old.step, old.path, old.metrics, new.metrics) == (9, paths[0], {"a": 4.5}, {"a": 5.5})
    assert new.size == os.path.getsize(paths[2])
    assert new.time == datetime.fromtimestamp(os.path.getmtime(paths[2]), UTC)
    script = "import sys, netwright as nw; nw.checkpoints(sys.argv[1]); print(*sys.modules)"
    assert "torch" not in finish("-c", script, tmp_path, preload="base").split()
    for path, cause in (paths[2], "one checkpoint"), (tmp_path / "none", "does not exist"):
        with pytest.raises(FileError, match=cause):
            nw.checkpoints(path)


def test_inspect_shows_metrics_and_plots_those_of_pruned_steps_too(tmp_path, monkeypatch):
    from matplotlib.figure import Figure

    run, drawn = tmp_path / "run", []
    for start in 0, 120:
        with running(run, keep=2, resumed_at=start or None) as save:
            for step in range(start + 1, start + 121 if not start else 124):
                save(step, {}, metrics={"$loss_": 1 / step})
    assert command("inspect", run, "--json")["checkpoints"][0]["metrics"] == {"$loss_": 1 / 122}
    savefig = Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda *a, **k: (drawn.append(a[0]), savefig(*a, **k)))
    assert "0.00813008" in command("inspect", run, "--plot", tmp_path / "a.PNG")
    (panel,) = drawn[0].axes
    assert panel.lines[0].get_xydata().tolist() == [[step, 1 / step] for step in range(1, 124)]
    assert list(panel.lines[1].get_xdata()) == [122, 123]
    assert [line[0][0] for line in panel.collections[0].get_segments()] == [120]
    assert (tmp_path / "a.PNG").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(ArgumentError, match="no kind of image"):
        command("inspect", run, "--plot", tmp_path / "a.txt")


@pytest.mark.parametrize("name", ["index.safetensors", "resume.safetensors"])
def test_a_named_checkpoint_does_not_make_the_run_look_like_one_checkpoint(tmp_path, name):
    with running(tmp_path) as save:
        save(1, {"step": 1}, name=name)
        save(2, {"step": 2})
    assert (nw.load(tmp_path / name), nw.load(tmp_path)) == ({"step": 1}, {"step": 2})
    assert command("inspect", tmp_path, "--json")["kind"] == "run"
