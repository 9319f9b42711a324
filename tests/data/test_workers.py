"""Workers outlive a scheduler's signals, and end with their loader."""

import gc
import multiprocessing
import os
import signal

import pytest
import torch

import netwright as nw
from tests.processes import finish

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


@pytest.mark.parametrize("dataset", [range(9), nw.data.Packed(["abcdef"], str.encode, length=1)])
def test_the_workers_of_a_pass_that_is_dropped_end_at_once(dataset):
    others = set(multiprocessing.active_children())
    next(iter(nw.DataLoader(dataset, num_workers=1)))
    assert set(multiprocessing.active_children()) <= others


def test_the_programs_later_children_of_a_fork_server_obey_sigterm(tmp_path):
    (tmp_path / "main.py").write_text(
        "import multiprocessing, signal, netwright as nw\n"
        "if __name__ == '__main__':\n"
        "    context = multiprocessing.get_context('forkserver')\n"
        "    list(nw.DataLoader(range(2), num_workers=1, multiprocessing_context=context))\n"
        "    with context.Pool(1) as pool:\n"
        "        print(pool.apply(signal.pthread_sigmask, (signal.SIG_BLOCK, [])), flush=True)\n"
        "        pool.close(), pool.join()\n"
    )
    assert finish(tmp_path / "main.py") == "set()\n"
