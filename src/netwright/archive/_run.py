"""Read a run's directory without disturbing it: nothing is locked, renamed or removed.

A live run may prune or rewrite a file at any moment, so a read that fails is tried again for as
long as it fails in a new way.
"""

import operator
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from netwright._io.files import EmptyFileError
from netwright._io.kinds import ARCHIVE_SUFFIX, INDEX, step_of
from netwright._io.storage import ChangedError, Listed, is_url, join, listing, split
from netwright.archive._container import DamageError
from netwright.archive._link import NOTE, SHARD, Link
from netwright.errors import ArchiveError, FileError, MissingFileError

T = TypeVar("T")

SHARED_BASE = "base-"  # starts the name of a file that only others depend on
NON_FINITE = f"{NOTE}non_finite"  # marks a checkpoint whose weights hold a NaN or an infinity
_ATTEMPTS = 100
_MOST_SCANNED = 10_000
_MOST_NAMED = 10
_MOST_CAUSES = 3


def checkpoints_in(folder: str) -> dict[str, Listed]:
    """Return the checkpoints of steps, from the newest. An unfinished upload is none."""
    for _ in range(1 if is_url(folder) else 5):  # a listing can fall between a save and a prune
        found = {name: item for name, item in listing(folder).items() if step_of(name) is not None}
        if found:
            break
    names = sorted(found, key=lambda name: step_of(name) or 0, reverse=True)
    while is_url(folder) and names and found[names[0]].is_folder:
        if INDEX in listing(join(folder, names[0])):
            break
        del names[0]
    return {name: found[name] for name in names}


def header_of(folder: str, name: str, *, is_folder: bool) -> Link:
    """Return a checkpoint's header, or that of its index. No file stays open."""
    path = join(folder, name)
    link = Link(join(path, INDEX) if is_folder else path)
    link.file.close()
    return link


def base_of(link: Link) -> str | None:
    """Return the name in the directory of the checkpoint that one depends on."""
    return link.base and link.base.partition("/")[0]


def retried(read: Callable[[], T]) -> T:
    """Return what `read` gives, unless it fails twice in the same way."""
    failure = None
    for _ in range(_ATTEMPTS):
        try:
            return read()
        except (DamageError, MissingFileError, ChangedError) as error:
            if str(error) == failure:
                raise
            failure = str(error)
    return read()


class Search(NamedTuple, Generic[T]):
    """The newest whole checkpoint, if there is one, and the damaged ones that are newer."""

    found: tuple[str, T] | None  # its name, and what was read from it
    damaged: list[str]
    causes: list[str]  # one for each damaged file, however many checkpoints need it


def search(
    folder: str,
    read: Callable[[str], T],
    agreed: Callable[[Callable[[], list[str]]], list[str]] = operator.call,
) -> Search[T]:
    """Call `read` on each checkpoint's path, from the newest, until one is not damaged.

    Listings go through `agreed`, so that ranks which search together see the same names.
    """
    for _ in range(_ATTEMPTS):
        damaged: dict[str, Exception] = {}
        for name in agreed(lambda: [*checkpoints_in(folder)]):
            try:
                result = read(join(folder, name))
            except (DamageError, EmptyFileError, MissingFileError) as error:
                if name not in agreed(lambda: [*listing(folder)]):
                    break
                damaged[name] = error.with_traceback(None)  # which holds what was read
            else:
                return Search((name, result), [*damaged], _causes(folder, damaged))
        else:
            return Search(None, [*damaged], _causes(folder, damaged))
    raise FileError(
        f"{folder} prunes its checkpoints faster than they can be read. Raise that run's keep."
    )


def _causes(folder: str, damaged: dict[str, Exception]) -> list[str]:
    by_file: dict[str, tuple[Exception, str]] = {}
    for name, error in damaged.items():
        path = join(folder, name)
        by_file.setdefault(getattr(error, "path", None) or path, (error, path))
    return [str(with_dependents(*pair)) for pair in [*by_file.values()][:_MOST_CAUSES]]


def newest_whole(folder: str, read: Callable[[str], T]) -> T:
    """Return what `read` gives for the path of the newest checkpoint that is not damaged."""
    found, _, causes = search(folder, lambda path: retried(partial(read, path)))
    if found is not None:
        if causes:
            warnings.warn(f"{' '.join(causes)} Reading {found[0]} instead.", stacklevel=3)
        return found[1]
    if causes:
        raise DamageError(f"Every checkpoint in {folder} is damaged. {' '.join(causes)}")
    named = sorted(name for name in listing(folder) if name.endswith(ARCHIVE_SUFFIX))
    remedy = f"Give the path of a file, such as {named[0]}." if named else "Check the path."
    raise FileError(f"{folder} is a folder with no checkpoint of a step in it. {remedy}")


@contextmanager
def naming_dependents(path: str) -> Iterator[None]:
    """Add to any report of damage which checkpoints are lost with the damaged file."""
    try:
        yield
    except DamageError as error:
        if (fuller := with_dependents(error, path)) is error:
            raise
        raise fuller from None


def with_dependents(error: Exception, opened: str) -> Exception:
    """Return the error that opening a path gave, with the damaged file's dependents named."""
    damaged = error.path if isinstance(error, DamageError) else opened
    if damaged is None:
        return error
    folder, name = split(damaged)
    if name == INDEX or SHARD.fullmatch(name):
        folder, name = split(folder)
    if damaged == opened and step_of(name) is None and not name.startswith(SHARED_BASE):
        return error
    try:
        lost = _dependents(folder, name)
    except FileError:
        return error
    if not lost:
        return error
    if len(lost) > _MOST_NAMED:
        lost[2 : 3 - _MOST_NAMED] = [f"the {len(lost) - _MOST_NAMED + 1:,} after it"]
    return DamageError(f"{error} These checkpoints depend on it: {', '.join(lost)}.", damaged)


def _dependents(folder: str, damaged: str) -> list[str]:
    children: dict[str | None, list[str]] = {}
    for name, item in sorted(listing(folder).items())[:_MOST_SCANNED]:
        with suppress(ArchiveError, FileError):
            if not name.startswith("."):
                base = base_of(header_of(folder, name, is_folder=item.is_folder))
                children.setdefault(base, []).append(name)
    found = [damaged]
    for name in found:
        found += children.pop(name, [])
    return sorted(set(found) - {damaged})
