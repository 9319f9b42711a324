"""The names in a run's directory, on a disk or in an object store. Only rank 0 changes them."""

import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from netwright._io.files import check_writable, is_temporary, sync_folder, temporary_name
from netwright._io.storage import is_url, remote
from netwright.archive._internal import INDEX
from netwright.errors import ArgumentError, CheckpointError, FileError, NetwrightError

_SUFFIX = ".safetensors"
_STEP = re.compile(r"step-(\d{9,})\.safetensors")

# A record lock is not inherited by loader workers, but does not keep out its own process either.
_locked_here: set[str] = set()


def file_name(steps: int, name: str | None) -> str:
    """Return the name of a step's checkpoint, or of one that the user has named."""
    if name is None:
        return f"step-{steps:09d}{_SUFFIX}"
    file = f"{name}".removesuffix(_SUFFIX) + _SUFFIX
    if not isinstance(name, str) or _STEP.fullmatch(file) or re.search(r"^\.|[/\\\0]", file):
        raise ArgumentError(
            f"A checkpoint cannot be named {name!r}. Choose a plain word such as 'best', with no "
            "slash or leading dot, that does not look like a step's name."
        )
    return file


class Directory:
    """A folder, or a prefix in an object store."""

    def __init__(self, place: str) -> None:
        self._is_remote = is_url(place)
        self.place = place.rstrip("/") if self._is_remote else os.path.abspath(place)

    def path(self, name: str) -> str:
        return f"{self.place}/{name}"

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Make the directory, keep other processes out, and clear what killed ones left."""
        with nullcontext() if self._is_remote else self._locked():
            for name, is_folder in self._list().items():
                unfinished = is_folder and self._is_remote and _STEP.fullmatch(name)
                if is_temporary(name) or (unfinished and INDEX not in self._list(name)):
                    self._remove(name)
            yield

    def checkpoints(self) -> list[str]:
        """Return the names of the steps' checkpoints, from the newest."""
        steps = {int(match[1]): name for name in self._list() if (match := _STEP.fullmatch(name))}
        return [steps[step] for step in sorted(steps, reverse=True)]

    def prune(self, keep: int | None) -> None:
        for name in self.checkpoints()[keep:] if keep else ():
            self._remove(name)

    def set_aside(self, name: str) -> None:
        """Keep a damaged checkpoint, under a name that is neither resumed from nor pruned."""
        aside = f"{name}.damaged"
        if aside in self._list():
            self._remove(aside)
        self._rename(name, aside)

    def stage(self, name: str, *, sharded: bool) -> str | None:
        """Return the folder to write a checkpoint's parts in, or None for a single file."""
        is_folder = self._list().get(name)
        if is_folder or (sharded and self._is_remote):
            return name  # the index commits it
        if not sharded:
            return None
        with self._local("written"):
            os.mkdir(self.path(staged := temporary_name(name)))
        return staged

    def commit(self, staged: str, name: str, shards: list[str]) -> None:
        """Give a folder with its index its name, and remove what that replaces."""
        for old in self._list(staged).keys() - {INDEX, *shards}:
            self._remove(f"{staged}/{old}")
        if staged != name:
            if name in self._list():
                self._remove(name)
            self._rename(staged, name)

    def _list(self, folder: str = "") -> dict[str, bool]:
        """Say for each name whether it is a folder."""
        if not self._is_remote:
            with self._local("read"), os.scandir(self.path(folder)) as entries:
                return {entry.name: entry.is_dir() for entry in entries}
        with remote(self.path(folder), "read") as (filesystem, key):
            try:
                found = filesystem.ls(key, detail=True)
            except FileNotFoundError:
                # A prefix has no existence of its own, but a mistyped bucket is no fresh start.
                filesystem.ls(key.partition("/")[0] or "/")
                return {}
        return {e["name"].rstrip("/").rpartition("/")[2]: e["type"] == "directory" for e in found}

    def _remove(self, name: str) -> None:
        if self._is_remote:
            with remote(self.path(name), "removed") as (filesystem, key):
                if filesystem.exists(f"{key}/{INDEX}"):
                    filesystem.rm(f"{key}/{INDEX}")
                if filesystem.exists(key):
                    filesystem.rm(key, recursive=True)
            return
        with self._local("pruned"):
            if os.path.isdir(self.path(name)) and not os.path.islink(self.path(name)):
                self._rename(name, doomed := temporary_name("removed"))  # never half a checkpoint
                shutil.rmtree(self.path(doomed))
            else:
                os.unlink(self.path(name))

    def _rename(self, old: str, new: str) -> None:
        if self._is_remote:
            with remote(self.path(old), "renamed") as (filesystem, key):
                filesystem.mv(key, key.removesuffix(old) + new, recursive=True)
            return
        with self._local("written"):
            os.rename(self.path(old), self.path(new))
            sync_folder(self.place)

    @contextmanager
    def _local(self, action: str) -> Iterator[None]:
        try:
            yield
        except NetwrightError:
            raise
        except OSError as error:
            raise FileError(
                f"The directory {self.place} cannot be {action}: {error.strerror}. "
                "Check the path, its permissions and the free space."
            ) from error

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with self._local("made"):
            os.makedirs(self.place, exist_ok=True)
            check_writable(lock := os.path.realpath(self.path(".lock")))
        busy = CheckpointError(
            f"{self.place} is in use by another live Checkpointer. Stop that run, or choose "
            "another directory."
        )
        if lock in _locked_here:
            raise busy
        with open(lock, "ab") as file:
            try:
                _lock(file.fileno())
            except (BlockingIOError, PermissionError):
                raise busy from None
            _locked_here.add(lock)
            try:
                yield
            finally:
                _locked_here.remove(lock)


def _lock(descriptor: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
