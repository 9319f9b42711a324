"""A fork that takes a model alone, from wherever it was saved."""

import pytest
import safetensors.torch
import torch
from torch import nn

import netwright as nw
from netwright.errors import ArgumentError, CheckpointError
from tests.compare import assert_same
from tests.contract.drivers import DRIVERS, Network, train


def fork(folder, source, model, name="net", **options):
    optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9)
    state = {name: model, "optimizer": optimizer, "log": {"mine": 1}}
    options = {"take": [name]} | options
    with nw.Checkpointer(folder, state, start_from=source, **options) as checkpoints:
        began = checkpoints.steps, checkpoints.forked
        checkpoints.step()
    assert (optimizer.state, optimizer.param_groups[0]["lr"]) == ({}, 0.5)
    return began


@pytest.mark.parametrize("driver", DRIVERS)
def test_from_every_kind_of_run_and_of_checkpoint(tmp_path, driver):
    weights = train(driver, run := tmp_path / "run")
    for number, source in enumerate([run, nw.checkpoints(run)[-1].path]):
        model = Network()
        assert fork(tmp_path / str(number), source, model) == (0, True)
        assert_same(dict(model.state_dict()), weights)
        assert nw.checkpoints(tmp_path / str(number))[0].origin["step"] == 8
    assert fork(tmp_path / "0", run, Network()) == (1, False)


def tied():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    model[1].weight = model[0].weight
    return model


def test_from_a_plain_file_that_holds_tied_weights_once(tmp_path):
    safetensors.torch.save_model(source := tied(), file := tmp_path / "model.safetensors")
    model = tied()
    rng = torch.get_rng_state()
    fork(tmp_path / "fork", file, model, "model")
    assert_same(model.state_dict(), source.state_dict())
    assert torch.equal(torch.get_rng_state(), rng)


@pytest.mark.parametrize(
    ("model", "options", "error", "message"),
    [
        (nn.Linear(3, 2), {}, CheckpointError, r"(?s)weight.*2, 2"),
        (nn.Linear(2, 2), {"take": ["nett"]}, ArgumentError, "Did you mean 'net'"),
        (nn.Linear(2, 2), {"take": "net"}, ArgumentError, "list of names"),
        (nn.Linear(2, 2), {"reset": ["log"]}, ArgumentError, "both"),
    ],
)
def test_refusals(tmp_path, model, options, error, message):
    safetensors.torch.save_model(nn.Linear(2, 2), file := tmp_path / "model.safetensors")
    with pytest.raises(error, match=message):
        fork(tmp_path / "fork", file, model, **options)
    assert not list(tmp_path.glob("fork/step-*"))
