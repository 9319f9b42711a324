"""Find the checkpoint that a run continues from.

Only damage, or weights that are not finite, make a run fall back on an older one. Any other error
is raised, and leaves the directory as it was.
"""

import warnings
from collections.abc import Callable
from typing import TypeVar

from netwright._io.storage import DamageError, split
from netwright.errors import CheckpointError
from netwright.parallel._internal import Group
from netwright.store._internal import Archive, Directory

T = TypeVar("T")
Names = Callable[[], list[str]]


def verify(directory: Directory, path: str, *, finite: bool) -> None:
    """Check what reading a checkpoint does not: a framework's own files, and the mark of NaNs."""
    if finite and not directory.checkpoint(split(path)[1]).is_finite:
        raise DamageError(f"{path} holds weights that are not finite.", path)
    if directory.kind == "trainer":
        with Archive(path) as archive:
            archive.check_files()


def newest_whole(
    directory: Directory, group: Group, read: Callable[[str], T], names: Names | None
) -> tuple[T | None, list[str]]:
    """Return what `read` gives for the first that is whole, and the names of those passed over."""
    found, damaged, causes = directory.search(read, group.first, names)
    if found is not None:
        name, result = found
        if damaged:
            warnings.warn(f"{' '.join(causes)} Resuming from {name} instead.", stacklevel=5)
        return result, damaged
    if damaged:
        raise CheckpointError(
            f"Every checkpoint in {directory.place} is damaged. Restore one from a copy, or move "
            "them away to start afresh.\n" + "\n".join(causes)
        )
    if group.first(directory.foreign):
        raise CheckpointError(
            f"{directory.place} holds a run that the stock trainer has saved. To continue it, "
            f"call `netwright adopt {directory.place}` once."
        )
    return None, []
