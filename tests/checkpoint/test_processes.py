"""Real runs, with real signals and real ranks."""

import json
import os
import shutil
import signal

import psutil
import pytest
import safetensors

import netwright as nw
from netwright.errors import CheckpointError
from tests.checkpoint.kills import TRAIN, assert_survives, newest
from tests.compare import assert_same
from tests.processes import finish, started, wait_for


@pytest.mark.parametrize(
    ("ranks", "kills", "options"),
    [
        (0, 3, ""),
        (0, 4, "--incremental"),
        (2, 1, "--incremental"),
        pytest.param(0, 200, "", marks=pytest.mark.soak),
        pytest.param(0, 200, "--incremental", marks=pytest.mark.soak),
        pytest.param(2, 20, "", marks=pytest.mark.soak),
        pytest.param(2, 20, "--incremental --fsdp", marks=pytest.mark.soak),
    ],
)
def test_a_killed_run_ends_on_identical_state(tmp_path, ranks, kills, options):
    assert_survives(tmp_path, kills, *options.split(), ranks=ranks)


def test_sigterm_to_the_group_saves_and_exits(tmp_path):
    with started(TRAIN, tmp_path, "--workers", 2, "--every", 999, "--pause", 0.05) as run:
        wait_for(run, "step", 2)
        with pytest.raises(CheckpointError, match="in use"), nw.Checkpointer(tmp_path, {}):
            pass
        os.killpg(run.pid, signal.SIGTERM)
        assert run.wait(60) == 143, run.errors()
    assert 3 <= nw.load(newest(tmp_path), key="netwright")["steps"] < 100


def test_sigterm_to_one_rank_stops_all_and_other_world_sizes_go_on(tmp_path):
    options = "--epochs", 1, "--every", 999
    with started(TRAIN, tmp_path / "two", *options, "--pause", 0.3, ranks=2) as run:
        wait_for(run, "step")
        psutil.Process(run.pid).children()[-1].terminate()
        run.wait(60)
    saved = nw.load(newest(tmp_path / "two"))
    with safetensors.safe_open(newest(tmp_path / "two"), "np") as file:
        assert sum(name.endswith("0.weight") for name in file.keys()) == 1  # noqa: SIM118
    assert saved["netwright.rank.0"]["generators"] != saved["netwright.rank.1"]["generators"]
    for ranks in (0, 3):
        shutil.copytree(tmp_path / "two", tmp_path / str(ranks))
        finish(TRAIN, tmp_path / str(ranks), *options, ranks=ranks)
        end = nw.load(newest(tmp_path / str(ranks)))
        others = [end[key]["state"]["log"] for key in end if key[-2:] in (".1", ".2")]
        seen = {i for log in (end["log"], *others) for i in log["seen"]}
        assert seen | set(saved["netwright.rank.1"]["state"]["log"]["seen"]) == set(range(96))


@pytest.mark.soak
def test_shards_resume_on_other_world_sizes_and_merge(tmp_path, cli):
    options = "--fsdp", "--epochs", 1, "--incremental"
    finish(TRAIN, tmp_path / "two", *options, "--stop", 12, ranks=2)
    folder = newest(tmp_path / "two")
    saved = nw.load(folder)
    assert saved["optimizer"]["state"][0]["exp_avg"].shape == (101, 16)
    for shard in folder.glob("rank-*"):
        assert len(next(iter(nw.load(shard).values()))) in (50, 51)
        assert shard.stat().st_size < saved["table"].nbytes / 2 * 0.8
    rows = json.loads(cli("inspect", folder.parent, "--json").stdout)["checkpoints"]
    assert (rows[0]["step"] > 1, rows[0]["base"]) == (True, None)  # it has been rebased
    assert rows[-1]["base"] is not None
    cli("verify", folder.parent)
    cli("convert", folder, "-o", tmp_path / "merged.safetensors")
    assert_same(nw.load(tmp_path / "merged.safetensors"), saved)
    for ranks in (0, 3):  # the epoch is over, so these only load and save
        shutil.copytree(tmp_path / "two", tmp_path / str(ranks))
        finish(TRAIN, tmp_path / str(ranks), *options[not ranks :], ranks=ranks)
        end = nw.load(newest(tmp_path / str(ranks)))
        assert end["netwright"]["world_size"] == max(1, ranks)
        assert_same(end["table"], saved["table"])
        assert_same(dict(end["model"]), dict(saved["model"]))
        assert_same(end["optimizer"]["state"], saved["optimizer"]["state"])
