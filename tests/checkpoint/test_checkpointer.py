"""When a Checkpointer saves, what it keeps and what it refuses."""

import random
import shutil
import signal
import sys
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import netwright as nw
from netwright.checkpoint import _lifecycle
from netwright.errors import ArchiveError, ArgumentError, CheckpointError, FileError


def count_to(folder, stop, **options):
    log = {"n": 0}
    with nw.Checkpointer(folder, {"log": log}, **{"every": 2} | options) as checkpoints:
        while log["n"] < stop:
            log["n"] += 1
            checkpoints.step()
    return checkpoints


def names(folder):
    return sorted(path.name.removesuffix(".safetensors") for path in folder.glob("[!.]*"))


def test_saving_pruning_and_resuming(tmp_path):
    first = count_to(tmp_path, 7)
    assert (first.resumed, first.finished, first.steps) == (False, False, 7)
    assert names(tmp_path) == ["step-000000004", "step-000000006", "step-000000007"]
    assert nw.load(tmp_path / "step-000000004.safetensors", key="log") == {"n": 4}
    stale = tmp_path / ".step-000000008.safetensors.0123456789ab.nw-tmp"
    stale.write_bytes(b"half")
    second = count_to(tmp_path, 8, keep=1)
    assert (second.resumed, second.finished, second.steps) == (True, True, 8)
    assert (names(tmp_path), stale.exists()) == (["step-000000008"], False)


def test_a_named_checkpoint_is_neither_pruned_nor_resumed(tmp_path):
    with pytest.raises(KeyError), nw.Checkpointer(tmp_path, {"log": {"n": 99}}) as checkpoints:  # noqa: PT012
        assert nw.load(checkpoints.save("best"), key="log") == {"n": 99}
        with pytest.raises(ArgumentError, match="slash"):
            checkpoints.save("../best")
        raise KeyError
    assert names(tmp_path) == ["best"]
    assert not count_to(tmp_path, 9, keep=1).resumed
    assert names(tmp_path) == ["best", "step-000000009"]


def test_the_snapshot_is_of_the_moment_of_the_step(tmp_path):
    log = {"x": torch.zeros(4_000_000)}
    with nw.Checkpointer(tmp_path, {"log": log}, every=1) as checkpoints:
        for _ in range(3):
            checkpoints.step()
            log["x"] += 1
    assert nw.load(tmp_path / "step-000000002.safetensors")["log"]["x"].unique().tolist() == [1]


def test_generators_are_restored(tmp_path):
    def draws():
        return random.gauss(0, 1), np.random.standard_normal(), torch.randn(1).item()

    with nw.Checkpointer(tmp_path, {}):
        draws()
    expected = draws()
    with nw.Checkpointer(tmp_path, {}):
        assert draws() == expected


@pytest.mark.parametrize("damage", [lambda b: b[:-1] + b"?", lambda b: b[:50], lambda b: b""])
def test_damage_falls_back_and_never_starts_over(tmp_path, damage):
    count_to(tmp_path, 6)
    newest = tmp_path / "step-000000006.safetensors"
    newest.write_bytes(damage(newest.read_bytes()))
    with pytest.warns(UserWarning, match="Resuming from step-000000004"):
        assert count_to(tmp_path, 5, keep=1).steps == 5
    assert names(tmp_path) == ["step-000000005", "step-000000006.safetensors.damaged"]
    (tmp_path / "step-000000005.safetensors").write_bytes(damage(b"x" * 99))
    with pytest.raises(CheckpointError, match="Every checkpoint"):
        count_to(tmp_path, 9)


def test_a_write_error_surfaces_at_the_next_call(tmp_path):
    with pytest.raises(FileError, match="run"):  # noqa: PT012, SIM117
        with nw.Checkpointer(tmp_path / "run", {}, every=1) as checkpoints:
            shutil.rmtree(tmp_path / "run")
            checkpoints.step()
            checkpoints.step()
    assert checkpoints.steps == 2


def test_a_compiled_model_continues_a_plain_one(tmp_path):
    plain, other = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    for model in (plain, torch.compile(other)):
        with nw.Checkpointer(tmp_path, {"model": model}):
            pass
    assert torch.equal(plain.weight, other.weight)


@pytest.mark.parametrize(
    ("state", "options", "error", "message"),
    [
        ({"log": {"hooks": [print]}}, {}, ArchiveError, r'state\["log"\]\["hooks"\]\[0\]'),
        ({"other": {}}, {}, CheckpointError, r"\['log'\].*\['other'\]"),
        ({"log": torch.nn.Linear(1, 1)}, {}, CheckpointError, "cannot be restored"),
        ({"log": 3}, {}, ArgumentError, "put it in a dict"),
        ({"log": {}}, {"every": 0}, ArgumentError, "every"),
        ({"log": {}}, {"keep": 0}, ArgumentError, "keep"),
    ],
)
def test_refusals_on_entry(tmp_path, state, options, error, message):
    count_to(tmp_path, 1)
    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(error, match=message):
        nw.Checkpointer(tmp_path, state, **options).__enter__()
    assert signal.getsignal(signal.SIGTERM) is handler
    assert count_to(tmp_path, 2).resumed


def test_misuse(tmp_path):
    with pytest.raises(CheckpointError, match="with block"):
        nw.Checkpointer(tmp_path, {}).step()
    with nw.Checkpointer(tmp_path, {}), pytest.raises(CheckpointError, match="in use"):
        count_to(tmp_path, 1)


def test_a_resumed_run_gets_the_threads_that_it_had(tmp_path):
    count_to(tmp_path, 1)
    threads = torch.get_num_threads()
    torch.set_num_threads(threads + 1)
    try:
        count_to(tmp_path, 2)
        assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(threads)


def test_by_default_a_checkpoint_comes_every_ten_minutes(tmp_path, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(_lifecycle, "time", SimpleNamespace(monotonic=lambda: now[0]))
    for folder, options, expected in ("a", {}, [10, 20]), ("b", {"every": None}, []):
        with suppress(KeyError), nw.Checkpointer(tmp_path / folder, {}, **options) as checkpoints:
            for _ in range(25):
                now[0] += 60
                checkpoints.step()
            raise KeyError
        assert names(tmp_path / folder) == [f"step-{step:09d}" for step in expected]


@pytest.mark.parametrize(("status", "saves"), [(0, True), (None, True), (1, False), ("no", False)])
def test_only_an_exit_with_status_zero_saves(tmp_path, status, saves):
    with pytest.raises(SystemExit) as ended, nw.Checkpointer(tmp_path, {}) as checkpoints:  # noqa: PT012
        checkpoints.step()
        sys.exit(status)
    assert (ended.value.code, names(tmp_path)) == (status, ["step-000000001"] * saves)


def test_an_exit_from_a_signals_handler_saves_nothing(tmp_path):
    before = signal.signal(signal.SIGUSR2, lambda *_: sys.exit(0))
    try:
        with pytest.raises(SystemExit), nw.Checkpointer(tmp_path, {}):
            signal.raise_signal(signal.SIGUSR2)
    finally:
        signal.signal(signal.SIGUSR2, before)
    assert names(tmp_path) == []
