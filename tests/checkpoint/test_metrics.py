"""Metrics, and the best checkpoints across kills."""

import math
from contextlib import suppress

import pytest
import torch

import netwright as nw
from netwright.errors import ArgumentError
from tests.processes import finish

LOSSES = [5.0, 3.0, math.nan, 1.0, 4.0, 2.0, 6.0, math.nan, 7.0, 8.0]


class KilledError(Exception):
    pass


def listed(folder):
    return {checkpoint.step: checkpoint.metrics for checkpoint in nw.checkpoints(folder)}


@pytest.mark.parametrize("incremental", [False, True])
@pytest.mark.parametrize(("mode", "best"), [("min", {4, 6}), ("max", {9, 10})])
def test_the_best_outlive_pruning_and_restarts(tmp_path, mode, best, incremental):
    options = {"keep": 1, "keep_best": ("loss", mode, 2), "incremental": incremental}
    for stop in 3, 5, 12:
        table = torch.zeros(2000, 16)
        with nw.Checkpointer(tmp_path, {"table": table}, **options) as checkpoints:
            for number in range(checkpoints.steps, stop):
                table[number] = 1
                checkpoints.step(metrics={"loss": LOSSES[number]} if number < 10 else None)
    found = listed(tmp_path)
    assert best | {12} <= found.keys() if incremental else best | {12} == found.keys()
    for checkpoint in nw.checkpoints(tmp_path):
        assert nw.load(checkpoint.path, key="table").sum() == 16 * checkpoint.step
    assert [found[step] for step in best] == [{"loss": LOSSES[step - 1]} for step in best]


def test_metrics_are_plain_numbers_and_outlast_the_final_save(tmp_path):
    with nw.Checkpointer(tmp_path, {"log": (log := {})}) as checkpoints:
        checkpoints.step(metrics={"loss": torch.ones(1, requires_grad=True) / 2, "tokens": 7})
        checkpoints.step()
        log["validated"] = True
        checkpoints.save(metrics={"accuracy": 0.25})
    assert listed(tmp_path) == {1: {"loss": 0.5, "tokens": 7.0}, 2: {"accuracy": 0.25}}


@pytest.mark.parametrize("metrics", [1.5, {"loss": "1.5"}, {"loss": torch.ones(2)}, {3: 1.0}])
def test_other_metrics_are_refused_and_count_no_step(tmp_path, metrics):
    with nw.Checkpointer(tmp_path, {}) as checkpoints:
        with pytest.raises(ArgumentError, match="names and numbers"):
            checkpoints.step(metrics=metrics)
        assert checkpoints.steps == 0


def keep_best_by_hand(folder, losses, stop):
    """Validate after each step, with a checkpoint after every fourth, and die at `stop`."""
    best = {"loss": math.inf}
    with suppress(KilledError), nw.Checkpointer(folder, {"best": best}, every=4) as checkpoints:
        while checkpoints.steps < stop:
            checkpoints.step()
            if losses[checkpoints.steps - 1] < best["loss"]:
                best["loss"] = losses[checkpoints.steps - 1]
                checkpoints.save("best")
        raise KilledError
    return nw.load(folder / "best.safetensors", key="best")["loss"]


def test_a_replay_never_replaces_a_named_checkpoint_by_an_earlier_one(tmp_path):
    losses = [9, 8, 7, 6, 5, 4, 3, 3, 2]
    assert keep_best_by_hand(tmp_path, losses, 3) == 7
    assert keep_best_by_hand(tmp_path, losses, 1) == 7  # there is no checkpoint to resume yet
    assert keep_best_by_hand(tmp_path, losses, 7) == 3
    assert keep_best_by_hand(tmp_path, losses, 5) == 3
    assert keep_best_by_hand(tmp_path, [*losses[:6], 3.5], 7) == 3  # a replay that is not exact
    assert keep_best_by_hand(tmp_path, losses, 9) == 2


def test_a_finished_run_may_write_a_name_again(tmp_path):
    for value in 1, 2:
        with nw.Checkpointer(tmp_path, {"log": (log := {})}) as checkpoints:
            log["value"] = value
            assert nw.load(checkpoints.save("final"), key="log") == {"value": value}


ON_RANKS = """
import sys, torch, netwright as nw
torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
with nw.Checkpointer(sys.argv[1], {}, keep=1, keep_best=("loss", "min", 2)) as checkpoints:
    for losses in [1, 9], [None, 2], [3, 0], [None, None]:
        checkpoints.step(metrics=None if losses[rank] is None else {"loss": losses[rank]})
torch.distributed.destroy_process_group()
"""


def test_the_first_rank_that_has_metrics_counts(tmp_path):
    (script := tmp_path / "train.py").write_text(ON_RANKS)
    finish(script, tmp_path / "run", ranks=2)
    assert listed(tmp_path / "run") == {1: {"loss": 1}, 2: {"loss": 2}, 4: {}}


def test_a_metric_that_keep_best_does_not_know_is_pointed_out(tmp_path):
    with (
        nw.Checkpointer(tmp_path, {"count": {"n": 0}}, keep_best=("los", "min", 1)) as checkpoints,
        pytest.warns(UserWarning, match=r"ranks by 'los', but the first metrics are \['loss'\]"),
    ):
        checkpoints.step(metrics={"loss": 1.0})
