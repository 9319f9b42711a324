from pathlib import Path

import pytest
import torch

import netwright as nw
from netwright.errors import CheckpointError
from tests.processes import finish


def test_what_differs_among_ranks_resumes_on_each(tmp_path):
    finish(Path(__file__).with_name("ranks.py"), tmp_path, ranks=2)
    about = nw.load(tmp_path / "ddp/whole/step-000000008.safetensors", key="netwright")
    assert about["per_rank"] == ["netwright.buffers"]
    model = torch.nn.Linear(1, 1)
    state = {"model": model, "optimizer": torch.optim.Adam(model.parameters())}
    with pytest.raises(CheckpointError, match="Resume on 2.*FSDP2"):
        nw.Checkpointer(tmp_path / "flat/whole", state).__enter__()
