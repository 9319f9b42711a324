"""The process groups over which micro-batches are summed, apart from those of the script."""

import functools
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import ClassVar

import numpy as np
import numpy.typing as npt
import torch
import torch.distributed as dist

from netwright._private.torch.groups import timeout_of
from netwright.parallel._group import Group


class Channel:
    """All ranks open it at the same point of the script, and it lasts as long as their world."""

    _open: ClassVar["weakref.WeakKeyDictionary[dist.ProcessGroup, Channel]"] = (
        weakref.WeakKeyDictionary()
    )

    def __init__(self) -> None:
        self.group = Group()
        self._handles = {"cpu": self.group.handle}

    @classmethod
    def current(cls) -> "Channel":
        world = dist.group.WORLD if dist.is_available() else None
        if world is None:
            return _lone()
        if world not in cls._open:
            cls._open[world] = cls()
        return cls._open[world]

    @classmethod
    def abandon(cls) -> None:
        """Have the next step open another, since this one may hold half a message."""
        cls._open.clear()

    def gather_bytes(self, own: bytes) -> npt.NDArray[np.uint8]:
        """Return a row of as many bytes from each rank. A ring would take a hop for each."""
        sent = torch.frombuffer(bytearray(own * self.group.size), dtype=torch.uint8)
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=self.group.handle)
        return received.numpy().reshape(self.group.size, -1)

    def handle(self, device: torch.device) -> dist.ProcessGroup | None:
        """Return the group for a device's tensors. All ranks must ask for a new one together."""
        if device.type not in self._handles:
            assert dist.group.WORLD is not None
            backend = dist.get_default_backend_for_device(device)
            timeout = timeout_of(dist.group.WORLD)
            self._handles[device.type] = dist.new_group(backend=backend, timeout=timeout)
        return self._handles[device.type]


@functools.cache
def _lone() -> Channel:
    return Channel()


def in_background(work: Callable[[], object], after: Future[None] | None = None) -> Future[None]:
    """Run work on a thread that, unlike an executor's, does not keep a failed rank from exiting."""
    future: Future[None] = Future()

    def run() -> None:
        try:
            if after is not None:
                after.result()
            work()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(None)

    threading.Thread(target=run, name="netwright-accumulate", daemon=True).start()
    return future


def on_own_stream(work: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Make work follow what is queued on a device now, and run beside what is queued later."""
    if device.type == "cpu":
        return work
    stream = torch.Stream(device)
    stream.wait_stream(torch.accelerator.current_stream(device))

    def run() -> None:
        with stream:
            work()
        stream.synchronize()

    return run
