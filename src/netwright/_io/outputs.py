"""The one rule for what a job writes: its outputs never destroy its inputs, or each other.

- No file that the job reads is replaced or deleted, under whatever name or link.
- No two outputs are one file.
- Only what netwright wrote is deleted.
- What was private stays so: see `replacing`, which writes one file.

Call `check_outputs` before long work, and write with `replacing` or `writing_folder`.
"""

import filecmp
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from netwright._io.files import (
    StrPath,
    check_writable,
    copy_permissions,
    is_temporary,
    local,
    shared_mode,
    sync_file,
    sync_folder,
    temporary_name,
)
from netwright._io.locks import BusyError, locked
from netwright._io.storage import is_url, local_path, locate, spelled_alike
from netwright.errors import ArgumentError, FileError

_LOCK = "writing.lock"


def check_outputs(outputs: Iterable[StrPath], inputs: Iterable[StrPath]) -> None:
    """Refuse an output that is an input, or another output.

    A folder among `inputs` stands for itself and for each file that is in it now.
    """
    written: dict[object, StrPath] = {}
    for output in outputs:
        if (key := _identity(output)) in written:
            raise ArgumentError(
                f"the outputs {written[key]} and {output} are one file. Give each its own path."
            )
        written[key] = output
    for source in _with_contents(inputs):
        if (key := _identity(source)) in written:
            raise ArgumentError(
                f"the output {written[key]} is the same as the input {source}, which would be "
                "lost. Choose another output."
            )


def _identity(path: StrPath) -> object:
    if is_url(path := locate(path).removeprefix("local://")):
        return spelled_alike(path)
    with suppress(OSError):
        status = os.stat(path)
        if status.st_ino:  # some mounts number no file
            return status.st_dev, status.st_ino
    return os.path.normcase(os.path.realpath(path))


def _with_contents(paths: Iterable[StrPath]) -> Iterator[StrPath]:
    for path in paths:
        yield path
        for folder, _, names in os.walk(path):
            yield from (os.path.join(folder, name) for name in names)


@contextmanager
def writing_folder(
    folder: StrPath,
    *,
    inputs: Collection[StrPath] = (),
    like: Collection[StrPath] = (),
    obsolete: Collection[str] = (),
    is_entry: Callable[[Path], bool] = lambda file: False,
) -> Iterator[Path]:
    """Yield an empty folder, whose files go into `folder` together if the block succeeds.

    A new folder appears with one rename. In one that exists, the files of those names are
    replaced, unless one is among `inputs`. All others stay, but for `obsolete`: the relative names
    of files that netwright is known to have written. A link there is replaced, not written through.

    `is_entry` tells the files that a reader opens first, such as a graph. They leave first and
    arrive last, so that a kill leaves no mix of old and new that loads. New files are as private
    as those that are replaced, and as those in `like`.
    """
    target = Path(os.path.realpath(local_path(folder)))
    home = next(path for path in (target, *target.parents) if path.exists())
    if not home.is_dir():
        raise FileError(
            f"{folder} cannot be written as a folder: {home} is a file. Choose another path."
        )
    with local(folder, "written"), _scratch(home) as scratch:
        stage = scratch / "new"
        stage.mkdir()
        yield stage
        names = [file.relative_to(stage) for file in stage.rglob("*") if file.is_file()]
        gone = {Path(name) for name in obsolete}.difference(names)
        mode = shared_mode([*like, *(target / name for name in (*names, *gone))])
        for name in names:
            with suppress(OSError):  # the mount has no modes
                (stage / name).chmod((stage / name).stat().st_mode & mode)
            copy_permissions(target / name, stage / name)
            sync_file(stage / name)
        if target.exists():
            changed = [name for name in names if not _is_same(stage / name, target / name)]
            old = [target / name for name in (*changed, *gone) if os.path.lexists(target / name)]
            for file in old:
                check_outputs([file], inputs)
                check_writable(file)
            old.sort(key=is_entry, reverse=True)
            changed.sort(key=is_entry)
            _exchange(old, {stage / name: target / name for name in changed}, scratch)
        else:
            target.parent.mkdir(parents=True, exist_ok=True)
            stage.rename(target)
        for parent in {target.parent, *((target / name).parent for name in names)}:
            sync_folder(parent)


def _is_same(new: Path, old: Path) -> bool:
    return old.is_file() and filecmp.cmp(new, old, shallow=False)


def _exchange(old: list[Path], moves: dict[Path, Path], scratch: Path) -> None:
    """Move the old files aside and the new ones in, or else put everything back."""
    if len(moves) == 1 and old == list(moves.values()):
        old = []  # one rename does both
    aside = {file: scratch / str(number) for number, file in enumerate(old)}
    with ExitStack() as undo:
        for source, destination in (aside | moves).items():
            destination.parent.mkdir(parents=True, exist_ok=True)
            os.replace(source, destination)
            undo.callback(os.replace, destination, source)
        undo.pop_all()


@contextmanager
def _scratch(home: Path) -> Iterator[Path]:
    """Yield a hidden folder. Those of killed jobs are removed: nothing holds their lock."""
    for lock in home.glob(f".*/{_LOCK}"):
        if is_temporary(lock.parent.name):
            with suppress(BusyError, OSError), locked(str(lock)):
                shutil.rmtree(lock.parent)
    scratch = home / temporary_name("folder")
    scratch.mkdir(0o700)
    try:
        with locked(str(scratch / _LOCK)):
            yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
