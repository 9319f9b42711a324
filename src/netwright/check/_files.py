"""Keep a copy of each file that a script is about to change, and put them all back afterwards.

Only the script's own writes are noted, so what other programs do meanwhile is never undone. Python
reports those that go through it. Of native code, only the writers in `_NATIVE` are seen. This
module is imported as the script's interpreter starts, and must load nothing heavy.
"""

import functools
import hashlib
import os
import re
import shutil
import stat
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from netwright.errors import FileError

_JOURNAL = "NETWRIGHT_CHECK_FILES"  # the environment variable that names the folder of copies
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_CACHES = re.compile(r"[/\\](__pycache__|\.cache|\.triton|torchinductor_|(models|datasets)--)")
_NATIVE = {
    "torch": ["save"],
    "torch.jit": ["save", "RecursiveScriptModule.save", "ScriptModule.save"],
    "torch.export": ["save"],
    "safetensors": ["serialize_file"],
    "safetensors.torch": ["serialize_file"],
    "safetensors.numpy": ["serialize_file"],
    "pyarrow.parquet": ["write_table"],
    "cv2": ["imwrite"],
}
# Python runs only the first sitecustomize on its path, so ours runs the next.
_AT_START = """\
import importlib.machinery, importlib.util, os, sys

import netwright.check._files

netwright.check._files.watch()
sys.path.remove(os.path.dirname(__file__))
if spec := importlib.machinery.PathFinder.find_spec(__name__):
    spec.loader.exec_module(importlib.util.module_from_spec(spec))
"""


@contextmanager
def protected() -> Iterator[tuple[Path, dict[str, str]]]:
    """Yield a scratch folder, and an environment in which all other writes are undone."""
    journal = Path(tempfile.mkdtemp(prefix="netwright-check-")).resolve()
    (journal / "sitecustomize.py").write_text(_AT_START, "utf-8")
    search = os.pathsep.join(filter(None, [str(journal), os.environ.get("PYTHONPATH")]))
    try:
        yield journal, {_JOURNAL: str(journal), "PYTHONPATH": search}
    finally:
        try:
            _put_back(journal)
        except OSError as error:
            raise FileError(
                f"A file that the script changed cannot be put back: {error}. The originals are "
                f"kept in {journal}."
            ) from None
        shutil.rmtree(journal)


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
        elif os.path.lexists(note / "copy") and _stamp(path) != _stamp(note / "copy"):
            shutil.copy2(note / "copy", path, follow_symlinks=False)


def _stamp(path: Path) -> tuple[int, int] | None:
    return (path.lstat().st_size, path.lstat().st_mtime_ns) if os.path.lexists(path) else None


@functools.cache
def watch() -> None:
    """Note this process's writes from now on."""
    if _JOURNAL in os.environ:
        sys.addaudithook(_Watcher(os.environ[_JOURNAL]).hear)


class _Watcher(threading.local):
    def __init__(self, journal: str) -> None:
        self._journal = journal
        self._is_copying = False
        self._wrap_native()

    def hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        match event, arguments:
            case "exec", _:  # a module is being imported
                self._wrap_native()
            case "open", (path, _, flags) if flags & _WRITING and not _is_data_set(path, flags):
                self._keep(path)
            case ("os.remove" | "os.rmdir", (path, -1)) | ("os.mkdir", (path, _, -1)):
                self._keep(path, follow=False)
            case "os.truncate" | "sqlite3.connect", (path, *_):
                self._keep(path)
            case "os.link" | "os.symlink", (_, path, *_):
                self._keep(path, follow=False)
            case "shutil.rmtree", (path, _):
                self._keep_tree(path)
            case "os.rename", (source, target, -1, -1):
                self._keep_tree(source, target)

    def _keep_tree(self, source: Any, *targets: Any) -> None:
        folder = Path(os.fsdecode(source))
        inside = () if folder.is_symlink() else folder.rglob("*")
        for path in [folder, *inside]:
            for root in source, *targets:
                self._keep(Path(os.fsdecode(root), path.relative_to(folder)), follow=False)

    def _keep(self, given: object, *, follow: bool = True) -> None:
        if self._is_copying or not isinstance(given, str | bytes | os.PathLike):
            return
        folder, name = os.path.split(os.path.abspath(os.fsdecode(given)))
        path = os.path.join(os.path.realpath(folder), name)
        path = os.path.realpath(path) if follow else path
        note = Path(self._journal, f"kept-{hashlib.sha256(os.fsencode(path)).hexdigest()}")
        is_ignored = path.startswith((self._journal, "/dev/", "/proc/")) or _CACHES.search(
            path.removeprefix(os.getcwd())
        )
        if is_ignored or note.exists() or (os.path.lexists(path) and _is_special(path)):
            return
        self._is_copying = True
        try:
            # This may run within `tempfile`, which then holds its lock.
            draft = Path(self._journal, os.urandom(16).hex())
            draft.mkdir()
            (draft / "path").write_bytes(os.fsencode(path))
            if os.path.islink(path) or os.path.isfile(path):
                shutil.copy2(path, draft / "copy", follow_symlinks=False)
            elif os.path.isdir(path):
                (draft / "folder").touch()
            with suppress(OSError):  # another rank was first
                draft.rename(note)
        finally:
            self._is_copying = False

    def _wrap_native(self) -> None:
        for module, names in _NATIVE.items():
            for name in names if module in sys.modules else ():
                kind, _, name = name.rpartition(".")
                owner = vars(sys.modules[module]).get(kind) if kind else sys.modules[module]
                write = getattr(owner, "__dict__", {}).get(name)
                if write is not None and not hasattr(write, "keeps_copies"):
                    setattr(owner, name, self._keeping(write))

    def _keeping(self, write: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(write)
        def keeping(*arguments: object, **options: object) -> object:
            for argument in *arguments, *options.values():
                if isinstance(argument, str | os.PathLike):
                    self._keep(argument)
            return write(*arguments, **options)

        vars(keeping)["keeps_copies"] = True
        return keeping


def _is_data_set(path: Any, flags: int) -> bool:
    """Recognise a large file in mode "r+", as `numpy.memmap` opens one by default."""
    is_in_place = flags & _WRITING == os.O_RDWR and os.path.isfile(path)
    return is_in_place and os.path.getsize(path) > 2**30


def _is_special(path: str) -> bool:
    """Recognise a pipe, a socket or a device."""
    return stat.S_IFMT(os.lstat(path).st_mode) not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)
