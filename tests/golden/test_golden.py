"""What each released format version stored still opens, and continues the same way."""

import shutil
from pathlib import Path

import pytest
import torch

import netwright as nw
from tests.compare import assert_same
from tests.golden import contents
from tests.integrations import lightning_runs, trainer_runs


@pytest.fixture(params=["v1"])
def golden(request, tmp_path):
    return shutil.copytree(Path(__file__).parent / request.param, tmp_path / "golden")


@pytest.fixture
def second(tmp_path):
    return shutil.copytree(Path(__file__).parent / "v2/checkpoint", tmp_path / "second")


@pytest.mark.filterwarnings("ignore:.*was saved with")
@pytest.mark.parametrize("version", ["v2", "v3"])
def test_incremental_files_open_and_their_run_continues(version, tmp_path):
    saved = shutil.copytree(Path(__file__).parent / version / "checkpoint", tmp_path / "saved")
    for step in range(1, 5):
        found = nw.load(saved / f"incremental/step-{step:09d}.safetensors", key="state")
        expected = torch.arange(4096.0).reshape(256, 16)
        expected[7 : 7 * step + 1 : 7] = -torch.arange(1.0, step + 1)[:, None]
        assert_same(found["table"], expected)
        assert ("late" in found, "passing" in found) == (step >= 3, step < 4)
    assert_same(contents.add_rows(saved / "incremental", 6), contents.add_rows(tmp_path / "a", 6))
    negative = nw.load(saved / "sharded", key="state")["table"][:, 0] < 0
    assert negative.nonzero().flatten().tolist() == [7, 14, 128 + 7, 128 + 14]
    assert_same(nw.load(saved / "shared.ckpt"), {"w": torch.arange(6.0), "step": 1})


def test_archive(golden):
    found = nw.load(golden / "archive.safetensors")
    for ours, fresh in zip(found.pop("generators"), contents.generators(), strict=True):
        draws = [
            torch.rand(3, generator=g) if isinstance(g, torch.Generator) else g.random(3)
            for g in (ours, fresh)
        ]
        assert draws[0].tolist() == draws[1].tolist()
    assert_same(contents.values(), found)
    whole, twin, part = found["tied"]
    part += 1
    assert twin is whole
    assert whole[0, 1, 0, 0] == 13


@pytest.mark.parametrize("name", contents.sources())
def test_a_sampler_continues_the_same_order(golden, name):
    saved, source = nw.load(golden / "samplers.safetensors", key=name), contents.sources()[name]
    source.load_state_dict(saved["state"])
    assert contents.draw(source, 12) == saved["next"]
    (unbroken := contents.sources()[name]).set_epoch(2)
    assert contents.draw(unbroken, 15)[3:] == saved["next"]


@pytest.mark.filterwarnings("ignore:.*was saved with")
def test_a_run_continues_as_if_unbroken(golden, second, tmp_path):
    expected = True, *contents.train(tmp_path / "whole", 8)[1:]
    assert contents.train(golden / "run", 8) == contents.train(second / "run", 8) == expected


def test_a_sharded_run(golden):
    model = torch.nn.Embedding(5, 3)
    with nw.Checkpointer(golden / "sharded", {"model": model}):
        assert torch.equal(model.weight, contents.table().weight)


@pytest.mark.filterwarnings("ignore:.*was saved with")
def test_lightning(golden, tmp_path):
    runs = (
        lightning_runs.fit(tmp_path / "a", file, accumulate_grad_batches=2)
        for file in (None, golden / "lightning.ckpt")
    )
    torch.testing.assert_close(*runs, rtol=0, atol=1e-4)  # it was written on another machine


@pytest.mark.filterwarnings("ignore:.*was saved with")
def test_trainer(golden, tmp_path):
    expected = trainer_runs.train(tmp_path / "a")
    shutil.copy(
        golden / "trainer.safetensors",
        (folder := tmp_path / "a/checkpoint-5") / "resume.safetensors",
    )
    torch.testing.assert_close(
        trainer_runs.train(tmp_path / "b", folder), expected, rtol=0, atol=2e-3
    )
