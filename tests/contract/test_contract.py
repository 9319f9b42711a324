"""What a run can count on, whichever of the three drivers it has."""

import errno
import fcntl
import functools
import logging
import os
import shutil
import signal
import tempfile
import uuid
import warnings
from pathlib import Path

import pytest
import torch

import netwright as nw
from netwright.errors import CheckpointError
from tests.compare import assert_same
from tests.contract import drivers
from tests.contract.drivers import DRIVERS, Run, train
from tests.processes import run as run_process

pytestmark = pytest.mark.parametrize("driver", DRIVERS)


class CrashError(Exception):
    """Leaves a run so that nothing more is saved."""


def crash(_):
    raise CrashError


@functools.cache
def unbroken(driver):
    with tempfile.TemporaryDirectory() as folder:
        return train(driver, Path(folder, "run"))


def crashed(driver, folder, step, **options):
    with pytest.raises(CrashError):
        train(driver, folder, Run(at={step: crash}, **options))


def steps_in(folder):
    return sorted({checkpoint.step for checkpoint in nw.checkpoints(folder)})


def files_in(folder):
    files = (file for file in folder.rglob("[!.]*") if file.is_file())
    return {file.relative_to(folder): file.read_bytes() for file in files}


def in_a_process(driver, folder, *arguments, **options):
    preload = "torch" if driver == "checkpointer" else "frameworks"
    return run_process(
        "-m", drivers.__name__, driver, folder, *arguments, preload=preload, **options
    )


def test_a_killed_run_ends_on_the_same_weights(driver, tmp_path):
    for step in 4, 7:
        in_a_process(driver, tmp_path / "run", step, "SIGKILL", status=-signal.SIGKILL)
    resumed = Run()
    assert_same(train(driver, tmp_path / "run", resumed), unbroken(driver))
    assert resumed.taken[0] in (3, 5, 7)  # a write in the background may have been cut off


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_saves_after_the_step_and_exits(driver, number, tmp_path):
    before = signal.getsignal(number)
    with pytest.raises(SystemExit) as ended:
        train(driver, tmp_path, Run(at={3: lambda _: os.kill(os.getpid(), number)}))
    assert (ended.value.code, signal.getsignal(number)) == (143, before)
    resumed = Run()
    assert_same(train(driver, tmp_path, resumed), unbroken(driver))
    assert resumed.taken == [4, 5, 6, 7, 8]


@pytest.mark.soak
@pytest.mark.parametrize("ranks", [2, 3])
def test_sigterm_to_one_rank_stops_all(driver, ranks, tmp_path):
    in_a_process(driver, tmp_path / "whole", ranks=ranks)
    in_a_process(driver, tmp_path / "run", 3, "SIGTERM", ranks=ranks, status=1)
    in_a_process(driver, tmp_path / "run", ranks=ranks)
    found, expected = (nw.load(tmp_path / f"{name}.safetensors") for name in ("run", "whole"))
    assert found["taken"] == [4, 5, 6, 7, 8]
    assert_same(found["weights"], expected["weights"])


def test_a_flipped_bit_in_any_file_is_noticed(driver, tmp_path):
    crashed(driver, folder := tmp_path / "run", 5)
    shutil.copytree(folder, tmp_path / "copy")
    newest = Path(nw.checkpoints(folder)[-1].path)
    for file in [newest] if newest.is_file() else sorted(newest.iterdir()):
        shutil.rmtree(folder)
        shutil.copytree(tmp_path / "copy", folder)
        data = bytearray(file.read_bytes())
        data[-2] ^= 1
        file.write_bytes(data)
        resumed = Run()
        with pytest.warns(UserWarning, match=f"{file.name}.*Resuming from"):
            assert_same(train(driver, folder, resumed), unbroken(driver))
        assert resumed.taken[0] == 3
        assert data in files_in(folder).values()  # it is set aside, and not removed


def test_a_run_whose_checkpoints_are_all_damaged_never_starts_over(driver, tmp_path):
    crashed(driver, tmp_path, 5)
    for name, data in files_in(tmp_path).items():
        (tmp_path / name).write_bytes(data[: len(data) // 2])
    before = files_in(tmp_path)
    with pytest.raises(CheckpointError, match="Every checkpoint"):
        train(driver, tmp_path)
    assert files_in(tmp_path) == before


@pytest.mark.parametrize("place", ["disk", "mount without locks", "store"])
def test_a_second_live_run_is_refused(driver, place, tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    def start_another(_):
        with torch.random.fork_rng(), pytest.raises(CheckpointError, match="in use"):
            train(driver, folder, second)

    if place == "mount without locks":
        monkeypatch.setattr(fcntl, "flock", unsupported)
    if place == "store" and driver == "trainer":
        pytest.skip("the Trainer writes only to a disk")
    folder = f"memory://{uuid.uuid4().hex}/run" if place == "store" else tmp_path
    second = Run()
    assert_same(train(driver, folder, Run(at={5: start_another})), unbroken(driver))
    assert (second.taken, steps_in(folder)) == ([], [6, 8])


def test_an_earlier_run_is_continued_or_left_alone(driver, tmp_path):
    train(driver, tmp_path, Run(steps=4))
    before = files_in(tmp_path)
    again = Run(resume=False, keep=1, lr=0.5)
    with pytest.raises(CheckpointError, match=r"earlier run|0\.05.*0\.5|0\.5.*0\.05"):
        train(driver, tmp_path, again)
    assert (again.taken, files_in(tmp_path)) == ([], before)


def test_another_learning_rate_is_refused_before_any_step(driver, tmp_path):
    crashed(driver, tmp_path, 5)
    before = files_in(tmp_path)
    changed = Run(lr=0.001)
    with pytest.raises(CheckpointError, match=r"(?s)0\.001.*amend"):
        train(driver, tmp_path, changed)
    assert (changed.taken, files_in(tmp_path)) == ([], before)


def test_pruning_goes_on_across_restarts_and_is_logged(driver, tmp_path, caplog):
    crashed(driver, tmp_path, 5)
    assert steps_in(tmp_path) == [2, 4]
    with caplog.at_level(logging.INFO, "netwright"):
        train(driver, tmp_path, Run(steps=10))
    assert steps_in(tmp_path)[-2:] == [8, 10]
    assert not {2, 6} & set(steps_in(tmp_path))  # Lightning spares the one that it resumed from
    said = [r.getMessage().split()[0] for r in caplog.records if r.name == "netwright"]
    assert said[:3] == ["restored", "saved", "pruned"]


def test_nan_weights_stop_the_run_and_a_restart_goes_back(driver, tmp_path):
    def spoil(model):
        model.layers[0].weight.data[0, 0] = torch.nan

    with pytest.raises(CheckpointError, match="not finite.*layers.0.weight"):
        train(driver, tmp_path, Run(keep=1, at={5: spoil}))
    resumed = Run(keep=1)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*not finite.*Resuming from")
        assert_same(train(driver, tmp_path, resumed), unbroken(driver))
    assert resumed.taken == [5, 6, 7, 8]


def test_a_run_saves_by_itself_between_the_checkpoints_that_it_was_asked_for(driver, tmp_path):
    crashed(driver, tmp_path, 4, options={"every": 3})
    resumed = Run()
    assert_same(train(driver, tmp_path, resumed), unbroken(driver))
    assert resumed.taken[0] == 4


def test_a_correct_run_gives_no_warning(driver, tmp_path):
    with warnings.catch_warnings(record=True, action="always") as caught:
        crashed(driver, tmp_path, 5)
        train(driver, tmp_path)
        train(driver, tmp_path, finished := Run())
    assert finished.taken == []
    frameworks = "lightning/pytorch", "lightning/fabric", "torch/", "transformers/"
    ours = [w for w in caught if not any(f"site-packages/{f}" in w.filename for f in frameworks)]
    assert [str(warning.message) for warning in ours] == []
