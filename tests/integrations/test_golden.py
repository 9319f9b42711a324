"""What the integrations stored in version 2 still resumes. `python -m` this file wrote it."""

import shutil
import tempfile
from pathlib import Path

import pytest
import torch

import netwright as nw
from tests.integrations import lightning_runs, trainer_runs
from tests.integrations.test_lightning import Logging
from tests.integrations.test_transformers import Scheduling

GOLDEN = Path(__file__).parents[1] / "golden/v2/integrations"
LIGHTNING = {"kind": Logging, "accumulate_grad_batches": 2, "max_epochs": 2}
TRAINER = {"extra": lambda: [Scheduling()], "save_steps": 5}

pytestmark = pytest.mark.filterwarnings("ignore:.*was saved with")  # another kind of processor


def test_lightning(tmp_path):
    files = None, GOLDEN / "lightning.ckpt"
    runs = (lightning_runs.fit(tmp_path, file, save=None, **LIGHTNING) for file in files)
    torch.testing.assert_close(*runs, rtol=0, atol=1e-3)


def test_trainer(tmp_path):
    expected = trainer_runs.train(tmp_path, **TRAINER)
    shutil.copy(GOLDEN / "trainer.safetensors", tmp_path / "checkpoint-5/resume.safetensors")
    resumed = trainer_runs.train(tmp_path, tmp_path / "checkpoint-5", **TRAINER)
    torch.testing.assert_close(resumed, expected, rtol=0, atol=2e-3)


if __name__ == "__main__":
    GOLDEN.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as name:
        lightning_runs.fit(scratch := Path(name), **LIGHTNING)
        checkpoint = nw.load(scratch / "batch-1-2.ckpt") | {"callbacks": {}}  # they name folders
        nw.save(checkpoint, GOLDEN / "lightning.ckpt")
        trainer_runs.train(scratch, **TRAINER)
        shutil.copy(scratch / "checkpoint-5/resume.safetensors", GOLDEN / "trainer.safetensors")
