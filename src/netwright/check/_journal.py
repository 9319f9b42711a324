"""Keep a copy of each file that a script is about to change, and put them all back afterwards.

Only the script's own writes are noted, so what other programs do to other files is never undone.
`_audit` and `_seccomp` report them. If a copy cannot be made, the write fails.
"""

import filecmp
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from stat import S_IMODE

from netwright.errors import FileError

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_DEVICES = "/dev/", "/proc/", "/sys/"
_CACHES = re.compile(r"[/\\](__pycache__|\.cache|\.triton|torchinductor_|(models|datasets)--)")


@contextmanager
def journal() -> Iterator[Path]:
    """Yield a scratch folder. What `keep` has noted in it is put back at the end."""
    folder = Path(tempfile.mkdtemp(prefix="netwright-check-")).resolve()
    try:
        yield folder
    finally:
        try:
            _put_back(folder)
        except OSError as error:
            raise FileError(
                f"A file that the script changed cannot be put back: {error}. The originals are "
                f"kept in {folder}."
            ) from None
        shutil.rmtree(folder)


def keep(journal: Path, given: str, *, follow: bool = False) -> None:
    """Note what is at a path, or with `follow` behind its link, unless that is noted already."""
    if given.startswith(_DEVICES):
        return
    folder, name = os.path.split(given)
    path = Path(os.path.realpath(given)) if follow else Path(os.path.realpath(folder), name)
    note = journal / f"kept-{hashlib.sha256(os.fsencode(path)).hexdigest()}"
    is_cache = _CACHES.search(str(path).removeprefix(os.getcwd()))
    if is_cache or str(path).startswith((str(journal), *_DEVICES)) or note.exists():
        return
    draft = journal / os.urandom(16).hex()  # this may run within `tempfile`, under its lock
    draft.mkdir()
    (draft / "path").write_bytes(os.fsencode(path))
    if path.is_symlink() or path.is_file():
        shutil.copy2(path, draft / "copy", follow_symlinks=False)
    elif path.is_dir():
        (draft / "folder").touch()
        shutil.copymode(path, draft / "folder")
    elif path.exists():  # a pipe or a socket
        return
    with suppress(OSError):  # another rank was first
        draft.rename(note)


def keep_tree(journal: Path, source: str, *targets: str) -> None:
    """Note a file or all of a folder, and the places that it is about to be moved to."""
    folder = Path(source)
    for path in folder, *(() if folder.is_symlink() else folder.rglob("*")):
        for root in source, *targets:
            keep(journal, str(root / path.relative_to(folder)))


def _put_back(journal: Path) -> None:
    notes = {Path(os.fsdecode(f.read_bytes())): f.parent for f in journal.glob("kept-*/path")}
    for path, note in sorted(notes.items(), reverse=True):  # a folder after what is in it
        if path.is_dir() and not path.is_symlink():
            if not (note / "folder").exists():
                with suppress(OSError):  # another program has put something there
                    path.rmdir()
        elif path.is_symlink() or (note / "copy").is_symlink() or not (note / "copy").exists():
            with suppress(FileNotFoundError, NotADirectoryError):
                path.unlink()
    for path, note in sorted(notes.items()):
        if (note / "folder").exists():
            path.mkdir(parents=True, exist_ok=True)
            _put_back_mode(path, note / "folder")
        elif os.path.lexists(note / "copy"):
            _put_back_mode(path, note / "copy")
            if not _is_same(path, note / "copy"):
                shutil.copy2(note / "copy", path, follow_symlinks=False)


def _put_back_mode(path: Path, kept: Path) -> None:
    if path.exists() and S_IMODE(path.stat().st_mode) != S_IMODE(kept.stat().st_mode):
        shutil.copymode(kept, path)


def _is_same(path: Path, copy: Path) -> bool:
    """Compare the bytes too: another file of that size and time may have been moved there."""
    is_as_old = path.exists() and path.stat().st_mtime_ns == copy.stat().st_mtime_ns
    return is_as_old and filecmp.cmp(path, copy, shallow=False)
