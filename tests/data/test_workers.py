"""Workers outlive a scheduler's signals, and end with their loader."""

import gc
import multiprocessing
import os
import signal

import pytest
import torch

import netwright as nw

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class Signalled(torch.utils.data.Dataset):
    handled = 0

    def __init__(self, number):
        self.number = number

    def __len__(self):
        return 3

    def __getitem__(self, index):
        os.kill(os.getpid(), self.number)
        return self.handled


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_worker_outlives_a_schedulers_signal(number):
    assert list(nw.DataLoader(Signalled(number), None, num_workers=2)) == [0, 0, 0]


def test_the_programs_own_handler_for_sigusr1_stays():
    dataset = Signalled(signal.SIGUSR1)
    before = signal.signal(signal.SIGUSR1, lambda *_: setattr(dataset, "handled", 1))
    try:
        assert list(nw.DataLoader(dataset, None, num_workers=1)) == [1, 1, 1]
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_a_loader_in_a_reference_cycle_stops_its_workers_in_order(monkeypatch):
    others = set(multiprocessing.active_children())
    monkeypatch.setattr("netwright.data._loader._workers._GRACE_SECONDS", 600)
    monkeypatch.setattr(multiprocessing.Process, "terminate", multiprocessing.Process.kill)
    loader = nw.DataLoader(range(4), 2, num_workers=1, persistent_workers=True)
    loader.owner = loader
    assert len(list(loader)) == 2
    (worker,) = set(multiprocessing.active_children()) - others
    del loader
    gc.collect()
    assert worker.exitcode == 0  # it was told to stop, and did not have to be killed
