"""The names in a run's directory, on a disk or in an object store. Only rank 0 changes them."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from netwright._io import storage
from netwright._io.files import check_writable, is_temporary, temporary_name
from netwright._io.kinds import ARCHIVE_SUFFIX, INDEX, LOCK, step_of
from netwright._io.locks import BusyError, locked
from netwright._io.storage import Listed
from netwright.archive._internal import SHARD, checkpoints_in
from netwright.errors import ArgumentError, CheckpointError


def named_file(name: str) -> str:
    """Return the file name of a checkpoint that the user has named."""
    file = f"{name}".removesuffix(ARCHIVE_SUFFIX) + ARCHIVE_SUFFIX
    if not isinstance(name, str) or step_of(file) is not None or re.search(r"^\.|[/\\\0]", file):
        raise ArgumentError(
            f"A checkpoint cannot be named {name!r}. Choose a plain word such as 'best', with no "
            "slash or leading dot, that does not look like a step's name."
        )
    return file


def absolute(place: str) -> str:
    return place.rstrip("/") if storage.is_url(place) else os.path.abspath(place)


class Directory:
    """A folder, or a prefix in an object store."""

    def __init__(self, place: str) -> None:
        self.is_remote, self.place = storage.is_url(place), absolute(place)

    def path(self, name: str) -> str:
        return storage.join(self.place, name)

    def is_at(self, place: str) -> bool:
        if self.is_remote or storage.is_url(place):
            return absolute(place) == self.place
        return os.path.realpath(place) == os.path.realpath(self.place)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Make the directory, keep other processes out, and clear what killed ones left."""
        with ExitStack() as stack:
            if not self.is_remote:
                self._lock(stack)
            for name, item in self._list().items():
                is_upload = self.is_remote and item.is_folder and step_of(name) is not None
                if is_temporary(name) or (is_upload and INDEX not in self._list(name)):
                    self.remove(name)
            yield

    def checkpoints(self) -> dict[str, Listed]:
        """Return the steps' checkpoints, from the newest."""
        return checkpoints_in(self.place)

    def shards(self, name: str) -> list[str]:
        """Return the files that ranks have written in a sharded checkpoint, in their order."""
        return sorted(filter(SHARD.fullmatch, self._list(name)))

    def remove(self, name: str) -> None:
        storage.remove(self.path(name))

    def set_aside(self, name: str) -> None:
        """Keep a damaged checkpoint, under a name that is neither resumed from nor pruned."""
        self.remove(aside := f"{name}.damaged")
        storage.rename(self.path(name), self.path(aside))

    def stage(self, name: str, *, sharded: bool) -> str | None:
        """Return the folder to write a checkpoint's parts in, or None for a single file."""
        old = self._list().get(name)
        if (old and old.is_folder) or (sharded and self.is_remote):
            return name  # the index commits it
        if not sharded:
            return None
        with storage.local(self.place, "written"):
            os.mkdir(self.path(staged := temporary_name(name)))
        return staged

    def commit(self, staged: str, name: str, shards: list[str]) -> None:
        """Give a folder with its index its name, and remove what that replaces."""
        for old in self._list(staged).keys() - {INDEX, *shards}:
            self.remove(f"{staged}/{old}")
        if staged != name:
            self.remove(name)
            storage.rename(self.path(staged), self.path(name))

    def _list(self, folder: str = "") -> dict[str, Listed]:
        return storage.listing(self.path(folder) if folder else self.place)

    def _lock(self, stack: ExitStack) -> None:
        try:
            with storage.local(f"The directory {self.place}", "made"):
                os.makedirs(self.place, exist_ok=True)
                check_writable(self.path(LOCK))
                stack.enter_context(locked(self.path(LOCK)))
        except BusyError:
            raise CheckpointError(
                f"{self.place} is in use by another live Checkpointer. Stop that run, or choose "
                "another directory."
            ) from None
