"""Keep a second process out of a folder where no lock does: in a store, or on some mounts.

The holder keeps an empty file in a folder of leases, and renews it under a new name every few
seconds. A newcomer takes over at once if the holder was a process of this machine that has ended.
Otherwise it watches for a renewal, and takes over if none comes. No clocks are compared.

Each side writes its own file before it looks for the other's, so they never both go on.
"""

import os
import re
import secrets
import socket
import threading
import time
from contextlib import suppress
from typing import Self

import psutil
import xxhash

from netwright._io import storage
from netwright._io.locks import BusyError
from netwright.errors import FileError

RENEWAL = 4.0  # seconds
PATIENCE = 20.0  # seconds without a renewal, after which the holder counts as dead
_NAME = re.compile(r"\w+-\d{1,9}-\w+\.\d+")  # machine, process, token and renewal
_held: set[str] = set()


class Lease:
    """A context manager, whose entry raises `BusyError` if the holder lives."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._owner = f"{_machine()}-{os.getpid()}-{secrets.token_hex(6)}"
        self._renewals = 0
        self._lock = threading.Lock()
        self._ended = threading.Event()

    def __enter__(self) -> Self:
        stale = self._stale()
        _held.add(self._owner)
        try:
            storage.touch(self._path(self._name))
            for name in stale:
                storage.remove(self._path(name))
            if self._names() != {self._name}:
                raise BusyError(self._folder)
        except BaseException:
            self.__exit__()
            raise
        threading.Thread(target=self._keep, name="netwright-lease", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._owner.split("-")[1] != str(os.getpid()):  # a forked child
            return
        self._ended.set()
        _held.discard(self._owner)
        with self._lock, suppress(FileError):  # then it runs out
            self._remove_own(self._names())
            storage.remove_if_empty(self._folder)

    def is_held(self) -> bool:
        """Say whether nobody has taken over, as one may after this process was suspended."""
        with self._lock:
            return self._name in self._names()

    @property
    def _name(self) -> str:
        return f"{self._owner}.{self._renewals}"

    def _keep(self) -> None:
        while not self._ended.wait(RENEWAL):
            with self._lock, suppress(FileError):  # an outage may pass
                if not self._ended.is_set():
                    self._renew()

    def _renew(self) -> None:
        new = f"{self._owner}.{self._renewals + 1}"
        storage.touch(self._path(new))
        names = self._names()
        if self._name in names:
            self._renewals += 1
            names.discard(new)
        else:
            self._ended.set()
        self._remove_own(names)

    def _remove_own(self, names: set[str]) -> None:
        for name in names:
            if name.startswith(self._owner):
                storage.remove(self._path(name))

    def _stale(self) -> set[str]:
        """Return the files of earlier holders, once it is clear that they have ended."""
        seen = names = self._names()
        deadline = time.monotonic() + PATIENCE
        while not all(map(_has_ended, names)) and time.monotonic() < deadline:
            if names - seen or any(name.partition(".")[0] in _held for name in names):
                raise BusyError(self._folder)
            time.sleep(RENEWAL / 10)
            names = self._names()
        return seen

    def _names(self) -> set[str]:
        try:
            return set(filter(_NAME.fullmatch, storage.names(self._folder)))
        except FileNotFoundError:
            return set()

    def _path(self, name: str) -> str:
        return storage.join(self._folder, name)


def _machine() -> str:
    """Name the set of processes that this one can see."""
    namespace = ""
    with suppress(OSError):
        namespace = os.readlink("/proc/self/ns/pid")
    return xxhash.xxh3_64_hexdigest(
        f"{socket.gethostname()} {psutil.boot_time()} {namespace}".encode()
    )


def _has_ended(name: str) -> bool:
    machine, pid, _ = name.split("-")
    if machine != _machine():
        return False
    if int(pid) == os.getpid():
        return name.partition(".")[0] not in _held
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return isinstance(error, psutil.NoSuchProcess)
