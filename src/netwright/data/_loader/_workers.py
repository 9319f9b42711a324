"""Run tasks on torch's worker machinery, in workers that live exactly as long as their parent.

Schedulers send SIGTERM to every process of a job, and Slurm warns with SIGUSR1. A worker that died
of either would take the run down before its next checkpoint, so workers obey them only when their
parent is closing them. A handler of the program's own for SIGUSR1 stays in place.
"""

import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import multiprocessing.util
import os
import signal
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from netwright._private.torch.loaders import queues_of, stop_workers
from netwright._warmup import warm_up
from netwright.data._loader._runner import Job, Runner, refuse_stop
from netwright.data._loader._source import Reply

_GRACE_SECONDS = 5  # as long as torch waits for a worker to finish its batch
_SIGNALS = {getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)}


class Workers:
    """A loader's worker processes, or with none of them its way to pinned memory."""

    def __init__(self, loader: DataLoader[Any], runner: Runner) -> None:
        warm_up()  # forked workers then find it done
        self._tasks = _Tasks()
        closing, notify = multiprocessing.Pipe(duplex=False)
        # At exit this runs before multiprocessing terminates its children and waits for them.
        self._announce_closing = multiprocessing.util.Finalize(
            self, _announce, (notify, closing), exitpriority=10
        )
        self._loader: DataLoader[Any] | None = DataLoader(
            runner,  # type: ignore[arg-type]
            batch_size=None,
            sampler=self._tasks,
            collate_fn=_unchanged,
            worker_init_fn=_Setup(loader.worker_init_fn, closing),
            generator=torch.Generator(),
            num_workers=loader.num_workers,
            pin_memory=loader.pin_memory,
            pin_memory_device=loader.pin_memory_device,
            timeout=loader.timeout,
            multiprocessing_context=loader.multiprocessing_context,
            prefetch_factor=loader.prefetch_factor if loader.num_workers else None,
            persistent_workers=loader.persistent_workers,
        )
        self._replies: Any = None

    def run(self, jobs: Iterator[Job], seed: int) -> Iterator[Reply]:
        """Return the replies to `jobs`, in order. `seed` seeds `worker_init_fn`."""
        assert self._loader is not None
        self._tasks.current = jobs
        self._loader.generator.manual_seed(seed)
        with _signals_blocked(self._loader):
            replies: Iterator[Reply] = iter(self._loader)
        if self._loader.num_workers and replies is not self._replies:
            # In a reference cycle, the collector would close the queues before torch has used them
            # to stop the workers. Held from outside, they outlast that.
            weakref.finalize(replies, _unchanged, queues_of(replies))
            self._replies = replies
        return replies

    def close(self) -> None:
        """Stop the workers and wait for them."""
        self._announce_closing()
        if self._replies is not None:
            stop_workers(self._replies)
        self._loader = self._replies = None


class _Tasks:
    """The sampler that torch sees. It may call `iter` more than once for one pass."""

    current: Iterator[Job]

    def __iter__(self) -> Iterator[Job]:
        return self.current


def _unchanged(reply: object) -> object:
    return reply


def _announce(notify: Connection, closing: Connection) -> None:
    notify.send_bytes(b"")
    notify.close()
    closing.close()


@contextmanager
def _signals_blocked(loader: DataLoader[Any]) -> Iterator[None]:
    """Have new workers inherit blocked signals, which covers them until they are set up."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    context = loader.multiprocessing_context or multiprocessing
    method = context.get_start_method() if loader.num_workers else "fork"
    if method != "fork":
        multiprocessing.resource_tracker.ensure_running()  # starting it unblocks SIGTERM
    if method == "forkserver":
        multiprocessing.forkserver.ensure_running()  # or all its children would inherit the mask
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _is_the_programs(handler: object) -> bool:
    """Say whether a handler is neither the default, nor ours and meant for the main process."""
    module = getattr(handler, "__module__", None) or ""
    return handler != signal.SIG_DFL and not module.startswith("netwright.")


@dataclass
class _Setup:
    """What a worker does first: tie its life to its parent's, then run the user's setup."""

    user_setup: Callable[[int], None] | None
    closing: Connection

    def __call__(self, worker_id: int) -> None:
        for number in _SIGNALS:
            if number == signal.SIGTERM or not _is_the_programs(signal.getsignal(number)):
                signal.signal(number, self._on_signal)
        if hasattr(signal, "pthread_sigmask"):
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
        threading.Thread(target=self._watch, args=(os.getppid(),), daemon=True).start()
        # Users expect their own dataset here, not the runner that torch was given.
        worker: Any = get_worker_info()
        object.__setattr__(worker, "dataset", worker.dataset.dataset)
        warm_up()
        try:
            if self.user_setup is not None:
                self.user_setup(worker_id)
        except StopIteration as stop:
            refuse_stop(stop)

    def _on_signal(self, *_: object) -> None:
        if self.closing.poll():
            os._exit(0)

    def _watch(self, parent_id: int) -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        deadline = float("inf")
        # The parent's later forks keep its end of the sentinel open, hence the look at its id.
        while parent.is_alive() and os.getppid() == parent_id and time.monotonic() < deadline:
            if self.closing.poll():
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
            parent.join(0.1)
        os._exit(0)
