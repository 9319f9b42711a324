"""The names in a run's directory, on a disk or in an object store. Only rank 0 changes them."""

import math
import operator
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from itertools import compress, takewhile
from typing import Any, Literal, TypeVar

from netwright._io import storage
from netwright._io.files import check_writable, is_temporary, local, temporary_name
from netwright._io.kinds import (
    ARCHIVE_SUFFIX,
    INDEX,
    LEASES,
    LOCK,
    TRAINER_INDEX,
    is_checkpoint_name,
    kind_of_head,
    step_name,
    step_of,
)
from netwright._io.leases import Lease
from netwright._io.locks import BusyError, has_local_locks, locked
from netwright._io.readers import open_file, read_range
from netwright._io.storage import DamageError, Listed, spelled_alike
from netwright._io.urls import redacted
from netwright.errors import ArgumentError, CheckpointError, FileError
from netwright.store._chains._link import BASE
from netwright.store._checkpoint import Checkpoint
from netwright.store._search import Names, Search, retried, search, with_dependents

T = TypeVar("T")
Kind = Literal["steps", "trainer", "lightning"]

BEST_SUFFIX = f".best{ARCHIVE_SUFFIX}"  # of a step's checkpoint that a worse one has replaced
_NAME_OF_KIND: dict[Kind, re.Pattern[str]] = {
    "steps": re.compile(r"step-([0-9]{9,30})(\.best)?\.safetensors"),
    "trainer": re.compile(r"checkpoint-([0-9]{1,30})"),
    "lightning": re.compile(r"(?!\.)(?:.*step=([0-9]{1,30}))?.*\.ckpt"),
}
_VERSION = re.compile(r"version_([0-9]{1,30})")
_REPLACED = "replaced-"
_REQUESTS = 16  # to a store at a time
_leases: dict[str, Lease] = {}  # of this process, by directory


class Directory:
    """A folder, or a prefix in an object store, whose checkpoints are of one kind."""

    def __init__(self, place: str, kind: Kind = "steps") -> None:
        self.is_remote = storage.is_url(place)
        self.place = place.rstrip("/") if self.is_remote else os.path.abspath(place)
        self.kind = kind
        self._pattern = _NAME_OF_KIND[kind]

    @classmethod
    def at(cls, path: str) -> "Directory | None":
        """Return the run in a folder, of whichever kind, or None if `path` is one checkpoint."""
        name = storage.split(path)[1]
        if step_of(name) is not None or not storage.is_folder(path):
            return None
        names = storage.names(path)
        for kind, pattern in _NAME_OF_KIND.items():
            if any(map(pattern.fullmatch, names)):
                return cls(path, kind)
        if INDEX in names or TRAINER_INDEX in names:
            return None
        versions = {int(match[1]): match[0] for match in map(_VERSION.fullmatch, names) if match}
        inner = ["lightning_logs", "checkpoints", *map(versions.get, sorted(versions)[::-1])]
        for folder in filter(names.__contains__, inner):  # where Lightning saves by default
            run = cls.at(storage.join(path, str(folder)))
            if run is not None and run.kind == "lightning":
                return run
        return None if is_checkpoint_name(name) else cls(path)

    def path(self, name: str) -> str:
        return storage.join(self.place, name)

    def is_at(self, place: str) -> bool:
        if self.is_remote or storage.is_url(place):
            return redacted(spelled_alike(place)) == redacted(spelled_alike(self.place))
        return os.path.realpath(place) == os.path.realpath(self.place)

    def name_of(self, step: int) -> str:
        return f"checkpoint-{step}" if self.kind == "trainer" else step_name(step)

    def is_own(self, name: str) -> bool:
        """Say whether a name is that of a checkpoint which retention covers."""
        return self._pattern.fullmatch(name) is not None

    def is_resumable(self, name: str) -> bool:
        return self.is_own(name) and not name.endswith(BEST_SUFFIX)

    def named(self, word: str) -> str:
        """Return the file name of a checkpoint that the user has named."""
        file = f"{word}".removesuffix(ARCHIVE_SUFFIX) + ARCHIVE_SUFFIX
        is_taken = self.is_own(file) or BASE.fullmatch(file)
        if not isinstance(word, str) or is_taken or re.search(r"^\.|[/\\\0]", file):
            raise ArgumentError(
                f"A checkpoint cannot be named {word!r}. Choose a plain word such as 'best', with "
                "no slash or leading dot, that does not look like a step's name."
            )
        return file

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Make the directory, keep other processes out, and clear what killed ones left."""
        with ExitStack() as stack:
            try:
                self._lock(stack)
            except BusyError:
                raise CheckpointError(
                    f"{self.place} is in use by another live run. Stop that run, or choose "
                    "another directory."
                ) from None
            for name in storage.names(self.place):
                own = name.removeprefix(_REPLACED)
                is_aside = self.kind == "trainer" and own != name and self.is_own(own)
                if is_aside and not self._is_committed(own):
                    self.remove(own)
                    storage.rename(self.path(name), self.path(own))
                elif is_aside or is_temporary(name):
                    self.remove(name)
            if self.is_remote and self.kind == "steps":
                for name in self._unfinished(self._listed()):
                    self.remove(name)
            yield

    def is_held(self) -> bool:
        """Say whether no other run has taken over since this process claimed it."""
        return self.place not in _leases or _leases[self.place].is_held()

    def names(self) -> list[str]:
        """Return the checkpoints that a run may resume from, the newest first."""
        if self.kind == "lightning":
            return [checkpoint.name for checkpoint in reversed(self.checkpoints())]
        return [*filter(self.is_resumable, self._committed())]

    def foreign(self) -> list[str]:
        """Return the checkpoints of the stock Trainer or of stock Lightning, the newest first."""
        return [name for name in self._listed() if self._is_foreign(name)]

    def checkpoint(self, name: str, item: Listed | None = None) -> Checkpoint:
        """Read one header. Its `error` says why if it cannot be read."""
        item = item or storage.look_up(self.path(name)) or Listed(False, 0, None)
        return Checkpoint.read(self.path(name), item, self._step_in(name))

    def checkpoints(self, *, named: bool = False) -> list[Checkpoint]:
        """Describe the checkpoints from the oldest, and after them those that the user `named`."""
        found = self._described(dict(reversed(self._committed().items())))
        if self.kind == "lightning":
            found = [item for item in found if not (item.error and self._is_foreign(item.name))]
            found.sort(key=lambda c: (math.inf if c.step is None else c.step, "last" in c.name))
        if named:
            others = storage.listing(self.place, self._is_named)
            found += self._described(dict(sorted(others.items())))
        return found

    def map(self, work: Callable[[Any], T], items: Iterable[object]) -> list[T]:
        """Do something for each item: in a store, where requests take long, several at a time."""
        if not self.is_remote:
            return [work(item) for item in items]
        with ThreadPoolExecutor(_REQUESTS) as pool:
            return [*pool.map(work, items)]

    def search(
        self,
        read: Callable[[str], T],
        agreed: Callable[[Names], list[str]] = operator.call,
        names: Names | None = None,
    ) -> Search[T]:
        """Call `read` on each checkpoint's path, from the newest, until one is not damaged.

        Listings go through `agreed`, so that ranks which search together see the same names.
        """
        return search(self.place, partial(agreed, names or self.names), read)

    def emptiness(self) -> FileError:
        """Return the refusal to read a run that has no checkpoint."""
        named = sorted(name for name in storage.names(self.place) if name.endswith(ARCHIVE_SUFFIX))
        remedy = f"Give the path of a file, such as {named[0]}." if named else "Check the path."
        if self.foreign():
            remedy = f"To take over the framework's own, run: netwright adopt {self.place}"
        return FileError(f"{self.place} is a folder with no checkpoint of a step in it. {remedy}")

    def remove(self, name: str) -> None:
        storage.remove(self.path(name))

    def set_aside(self, name: str) -> None:
        """Keep a damaged checkpoint, under a name that is neither resumed from nor pruned."""
        aside = f"{name}.damaged"
        self.remove(aside)
        storage.rename(self.path(name), self.path(aside))

    def clear(self, name: str) -> None:
        """Make room for a Trainer's folder. A whole one of that name is kept until `commit`."""
        if self._is_committed(name):
            self.remove(_REPLACED + name)
            storage.rename(self.path(name), self.path(_REPLACED + name))
        self.remove(name)

    def stage(self, name: str, *, sharded: bool) -> tuple[str, str | None]:
        """Return the name to write a checkpoint under, and its index if that is a folder."""
        if self.kind == "trainer":
            return name, TRAINER_INDEX
        old = storage.look_up(self.path(name))
        is_link = os.path.islink(self.path(name))  # which is replaced, and never written through
        if (old and old.is_folder and not is_link) or (sharded and self.is_remote):
            return name, INDEX  # the index commits it
        if not sharded:
            return temporary_name(name) if is_link else name, None
        staged = temporary_name(name)
        with local(self.place, "written"):
            os.mkdir(self.path(staged))
        return staged, INDEX

    def commit(self, staged: str, name: str, index: str | None, shards: list[str]) -> None:
        """Give what was staged its name, and remove what that replaces."""
        if self.kind == "trainer":
            self.remove(_REPLACED + name)
        elif index is not None:
            for old in set(storage.names(self.path(staged))) - {index, *shards}:
                self.remove(f"{staged}/{old}")
            if staged != name:
                self.remove(name)
        if staged != name:
            storage.rename(self.path(staged), self.path(name))

    def _listed(self) -> dict[str, Listed]:
        """Return whatever has the name of a checkpoint, the newest first."""
        for _ in range(1 if self.is_remote else 5):  # it can fall between a save and a prune
            if found := storage.listing(self.place, self._pattern.fullmatch):
                break
        order = sorted(found, key=lambda name: (self._step_in(name) or 0, name), reverse=True)
        return {name: found[name] for name in order}

    def _committed(self) -> dict[str, Listed]:
        found = self._listed()
        if self.kind == "trainer":
            return dict(compress(found.items(), self.map(self._is_committed, found)))
        for name in self._unfinished(found) if self.is_remote else ():
            del found[name]
        return found

    def _unfinished(self, found: dict[str, Listed]) -> list[str]:
        """Return the newest folders in a store, for as long as their upload lacks its index."""
        return [*takewhile(lambda n: found[n].is_folder and not self._is_committed(n), found)]

    def _is_committed(self, name: str) -> bool:
        index = TRAINER_INDEX if self.kind == "trainer" else INDEX
        if self.is_remote:
            return index in storage.names(self.path(name))
        return storage.look_up(self.path(f"{name}/{index}")) is not None

    def _is_foreign(self, name: str) -> bool:
        if self.kind == "trainer":
            is_stock = storage.look_up(self.path(f"{name}/scheduler.pt")) is not None
            return is_stock and not self._is_committed(name)
        return self.kind == "lightning" and is_pickle(self.path(name))

    def _is_named(self, name: str) -> bool:
        is_other = self.is_own(name) or name.startswith(".") or BASE.fullmatch(name)
        return self.kind == "steps" and name.endswith(ARCHIVE_SUFFIX) and not is_other

    def _step_in(self, name: str) -> int | None:
        match = self._pattern.fullmatch(name)
        return int(match[1]) if match and match[1] else None

    def _described(self, found: dict[str, Listed]) -> list[Checkpoint]:
        read = self.map(lambda name: self.checkpoint(name, found[name]), found)
        # A live run may have rewritten or pruned one since it was listed.
        again = (self.checkpoint(item.name) if item.error else item for item in read)
        return [item for item in again if not item.error or storage.look_up(item.path)]

    def _lock(self, stack: ExitStack) -> None:
        if not self.is_remote:
            with local(f"The directory {self.place}", "made"):
                os.makedirs(self.place, exist_ok=True)
                check_writable(self.path(LOCK))
                if not has_local_locks(self.place) and stack.enter_context(locked(self.path(LOCK))):
                    return
        _leases[self.place] = stack.enter_context(Lease(self.path(LEASES)))
        stack.callback(_leases.pop, self.place, None)


def is_pickle(path: str) -> bool:
    with suppress(FileError), closing(open_file(path)) as file:
        return kind_of_head(bytes(read_range(file, 0, 9))) == "pickle"
    return False


def reading(path: str, read: Callable[[str], T]) -> T:
    """Return what `read` gives for a file or a checkpoint, or for a run's newest whole one."""
    if (run := Directory.at(path)) is None:
        try:
            return retried(partial(read, path))
        except DamageError as error:
            raise with_dependents(error, path) from None
    found, _, causes = run.search(lambda place: retried(partial(read, place)))
    if found is not None:
        if causes:
            warnings.warn(f"{' '.join(causes)} Reading {found[0]} instead.", stacklevel=3)
        return found[1]
    if causes:
        raise DamageError(f"Every checkpoint in {path} is damaged. {' '.join(causes)}")
    raise run.emptiness()
