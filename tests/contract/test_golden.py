"""Folders of each version go on. Each is from a run of `drivers` that died in its fifth step."""

import os
import shutil
from pathlib import Path

import pytest
import torch

import netwright as nw
from tests.contract.drivers import Run, train
from tests.contract.test_contract import in_a_process, unbroken

GOLDEN = Path(__file__).parents[1] / "golden"
# They were written on another machine, perhaps with another kind of processor.
CLOSE = {"rtol": 0, "atol": 1e-4}


@pytest.mark.filterwarnings("ignore:.*was saved with", "ignore:The dirpath has changed")
@pytest.mark.parametrize(
    ("version", "driver"), [("v2", "lightning"), ("v3", "lightning"), ("v3", "checkpointer")]
)
def test_a_run_goes_on(tmp_path, version, driver):
    folder = shutil.copytree(GOLDEN / version / "runs" / driver, tmp_path / "run")
    assert [checkpoint.step for checkpoint in nw.checkpoints(folder)] == [4]
    resumed = Run()
    torch.testing.assert_close(train(driver, folder, resumed), unbroken(driver), **CLOSE)
    assert resumed.taken == [5, 6, 7, 8]


def test_a_run_on_two_ranks_goes_on(tmp_path):
    for version in "v2", "v3":
        shutil.copytree(GOLDEN / version / "runs/checkpointer-two-ranks", tmp_path / version)
    folders = (str(tmp_path / name) for name in ("whole", "v2", "v3"))
    in_a_process("checkpointer", os.pathsep.join(folders), ranks=2)
    expected = nw.load(tmp_path / "whole.safetensors", key="weights")
    for version in "v2", "v3":
        found = nw.load(tmp_path / f"{version}.safetensors")
        assert found["taken"] == [5, 6, 7, 8]
        torch.testing.assert_close(found["weights"], expected, **CLOSE)
