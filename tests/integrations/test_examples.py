"""Each framework's example, killed as a preempted machine would be."""

import time
from pathlib import Path

import pytest
import torch

import netwright as nw
from tests.processes import finish, started

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("example", "options", "ranks", "checkpoint"),
    [
        ("with_lightning.py", ["--epochs", 3], 0, "last.ckpt"),
        ("with_transformers.py", ["--steps", 45], 0, "checkpoint-25/resume.safetensors"),
        ("with_fsdp.py", ["--steps", 40], 2, "step-000000004.safetensors"),
    ],
)
@pytest.mark.soak
def test_a_killed_run_ends_with_the_same_weights(example, options, ranks, checkpoint, tmp_path):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    command = [EXAMPLES / example, *options, "--out"]
    printed = finish(*command, whole, ranks=ranks)
    with started(*command, broken, ranks=ranks) as process:
        while not (broken / "checkpoints" / checkpoint).exists():
            assert process.poll() is None, process.errors()
            time.sleep(0.01)
    assert not (broken / "weights.safetensors").exists()
    resumed = finish(*command, broken, ranks=ranks)
    assert resumed.count("loss") < printed.count("loss")  # it did not start afresh

    weights = [nw.load(run / "weights.safetensors") for run in (whole, broken)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    for file in (broken / "checkpoints").rglob("*"):
        assert file.is_dir() or not file.read_bytes().startswith(
            (b"PK", b"\x80\x02", b"\x80\x04\x95")
        )
