"""Metrics, history, digests of other files and strided pieces, as they were first stored."""

from pathlib import Path

import numpy as np

import netwright as nw
from netwright.store._history import History
from netwright.store._internal import Directory
from tests.store.runs import command

GOLDEN = Path(__file__).parent.parent / "golden/v3/store"


def test_metrics_and_history():
    found = [(own.name, own.step, own.metrics) for own in nw.checkpoints(GOLDEN / "run")]
    assert found == [
        ("step-000000002.best.safetensors", 2, {"loss": 1}),
        ("step-000000003.safetensors", 3, {"loss": 4}),
    ]
    losses = {1: {"loss": 2}, 2: {"loss": 3}, 3: {"loss": 4}}
    assert History.read(Directory(str(GOLDEN / "run"))) == History(losses, restarts=[2])


def test_strided_pieces_in_a_frameworks_file():
    assert "whole" in command("verify", GOLDEN / "trainer")
    weights = nw.load(GOLDEN / "trainer", key="model", framework="numpy")
    np.testing.assert_array_equal(weights["w"], np.arange(10).reshape(5, 2))


def test_the_model_of_a_ddp_run_of_version_2_has_the_bare_keys(tmp_path):
    run = GOLDEN.parents[1] / "v2/ranks/ddp"
    stored = nw.load(run, framework="numpy")["model"]
    bare = {key.removeprefix("module."): value for key, value in stored.items()}
    command("convert", run, "--key", "model", "-o", tmp_path / "a.safetensors")
    model = nw.load(run, key="model", framework="numpy")
    for found in model, nw.load(tmp_path / "a.safetensors", framework="numpy"):
        np.testing.assert_equal(dict(found), bare)
    assert [*model._metadata] == ["", "0", "1", "2"]
    whole = nw.load(run, framework="numpy")
    whole = {key: whole[key] for key in ("model", "netwright")} | {
        "netwright.layout": {"groups": {"o": {"names": [[f"model.{key}" for key in stored]]}}}
    }
    nw.save(whole, own := tmp_path / "own.safetensors")  # its child is called `module`
    assert [*nw.load(own, key="model", framework="numpy")] == [*stored]
