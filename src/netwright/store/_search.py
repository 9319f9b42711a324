"""Read a run's directory without disturbing it: nothing is locked, renamed or removed.

A live run may prune or rewrite a file at any moment, so a read that fails is tried again for as
long as it fails in a new way.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Generic, NamedTuple, TypeVar

from netwright._io.files import EmptyFileError
from netwright._io.kinds import INDEX, step_of
from netwright._io.storage import ChangedError, DamageError, join, listing, split
from netwright.errors import ArchiveError, FileError, MissingFileError
from netwright.store._chains._link import BASE, SHARD, Link

T = TypeVar("T")
Names = Callable[[], list[str]]

UNREADABLE = (DamageError, EmptyFileError, MissingFileError, ChangedError)
_ATTEMPTS = 100
_MOST_NAMED = 10
_MOST_CAUSES = 5


def retried(read: Callable[[], T]) -> T:
    """Return what `read` gives, unless it fails twice in the same way."""
    failure = None
    for _ in range(_ATTEMPTS):
        try:
            return read()
        except UNREADABLE as error:
            if str(error) == failure:
                raise
            failure = str(error)
    return read()


class Search(NamedTuple, Generic[T]):
    """The newest whole checkpoint, if there is one, and the damaged ones that are newer."""

    found: tuple[str, T] | None  # its name, and what was read from it
    damaged: list[str]
    causes: list[str]  # one for each damaged file, however many checkpoints need it


def search(folder: str, names: Names, read: Callable[[str], T]) -> Search[T]:
    """Call `read` on the path of each of `names`, until one is not damaged."""
    for _ in range(_ATTEMPTS):
        damaged: dict[str, Exception] = {}
        for name in names():
            try:
                result = read(join(folder, name))
            except UNREADABLE as error:
                if name not in names():
                    break
                damaged[name] = error.with_traceback(None)  # which holds what was read
            else:
                return Search((name, result), [*damaged], causes(folder, damaged))
        else:
            return Search(None, [*damaged], causes(folder, damaged))
    raise FileError(
        f"{folder} prunes its checkpoints faster than they can be read. Raise that run's keep."
    )


def causes(folder: str, damaged: dict[str, Exception]) -> list[str]:
    """Word the errors of some checkpoints, with one message for each file that is at fault."""
    by_file: dict[str, tuple[Exception, str]] = {}
    for name, error in damaged.items():
        path = join(folder, name)
        by_file.setdefault(getattr(error, "path", None) or path, (error, path))
    return [str(with_dependents(*pair)) for pair in [*by_file.values()][:_MOST_CAUSES]]


def with_dependents(error: Exception, opened: str) -> Exception:
    """Return the error that opening a path gave, with the damaged file's dependents named."""
    damaged = error.path if isinstance(error, DamageError) else opened
    if damaged is None:
        return error
    folder, name = split(damaged)
    if name == INDEX or SHARD.fullmatch(name):
        folder, name = split(folder)
    if damaged == opened and step_of(name) is None and not BASE.fullmatch(name):
        return error
    children: dict[str, list[str]] = {}
    with suppress(FileError):
        for child, base in bases_in(folder).items():
            children.setdefault(base, []).append(child)
    found = [name]
    for parent in found:
        found += children.pop(parent, [])
    if not (lost := sorted(set(found) - {name})):
        return error
    if len(lost) > _MOST_NAMED:
        lost[2 : 3 - _MOST_NAMED] = [f"the {len(lost) - _MOST_NAMED + 1:,} after it"]
    return DamageError(f"{error} These checkpoints depend on it: {', '.join(lost)}.", damaged)


def bases_in(folder: str, wanted: Callable[[str], object] = bool) -> dict[str, str]:
    """Return, for each `wanted` name in a folder that depends on another there, that other."""
    bases = {}
    for name, item in listing(folder, lambda name: name[0] != "." and wanted(name)).items():
        path = join(folder, name)
        with suppress(ArchiveError, FileError):  # it may be a file of any kind, or a pipe
            if base := Link.header(join(path, INDEX) if item.is_folder else path).base:
                bases[name] = base.partition("/")[0]
    return bases
