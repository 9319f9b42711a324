"""Inside the script: note Python's writes in the journal, and let none reach a URL.

This works on any system. Of native code it sees only the writers in `_GUARDS`, and `_seccomp` sees
the rest. The module is imported as the script's interpreter starts, and must load nothing heavy.
"""

import functools
import os
import re
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from netwright.check._journal import WRITING, keep, keep_tree

Function = Callable[..., object]

# Requests that replace or delete what a store holds. EC2 hands out credentials after a PUT.
_OVERWRITES = re.compile(rb"(PUT|PATCH|DELETE) (?!/latest/api/token)|POST \S*(\?delete|/upload/)")
_FSSPEC_WRITES = "pipe pipe_file put put_file rm rm_file mv copy cp_file touch mkdir makedirs rmdir"
# Python runs only the first sitecustomize on its path, so ours runs the next.
_AT_START = """\
import importlib.machinery, importlib.util, os, sys

import netwright.check._audit

netwright.check._audit.watch(os.path.dirname(__file__))
sys.path.remove(os.path.dirname(__file__))
if spec := importlib.machinery.PathFinder.find_spec(__name__):
    spec.loader.exec_module(importlib.util.module_from_spec(spec))
"""

_journal: Path
_thread = threading.local()  # `is_noting` while the journal's own writes are under way


def environment(journal: Path) -> dict[str, str]:
    """Return the variables with which each Python process calls `watch` as it starts."""
    (journal / "sitecustomize.py").write_text(_AT_START, "utf-8")
    search = os.pathsep.join(filter(None, [str(journal), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": search, "WANDB_MODE": "offline"}


@functools.cache
def watch(journal: str) -> None:
    """Guard this process's writes from now on."""
    global _journal
    _journal = Path(journal)
    _guard_libraries()
    sys.addaudithook(_hear)


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    match event, arguments:
        case "exec", _:  # a module is being imported
            _guard_libraries()
        case "open", (path, _, flags) if flags & WRITING:
            _note(keep, path, follow=True)
        case ("os.truncate" | "sqlite3.connect", (path, *_)) | ("os.chmod", (path, _, -1)):
            _note(keep, path, follow=True)
        case ("os.remove" | "os.rmdir", (path, -1)) | ("os.mkdir", (path, _, -1)):
            _note(keep, path)
        case "os.link" | "os.symlink", (_, path, *_):
            _note(keep, path)
        case ("shutil.rmtree", (*paths, _)) | ("os.rename", (*paths, -1, -1)):
            _note(keep_tree, *paths)
        case "http.client.send", (connection, bytes(request)) if _OVERWRITES.match(request):
            raise PermissionError(
                f"netwright check cannot undo a write to {connection.host}, and refuses it. Have "
                "the script write to a local folder while it is checked."
            )


def _note(how: Function, *paths: Any, **options: bool) -> None:
    if isinstance(paths[0], str | bytes | os.PathLike) and not vars(_thread).get("is_noting"):
        _thread.is_noting = True
        try:
            how(_journal, *map(os.fsdecode, paths), **options)
        finally:
            _thread.is_noting = False


def _keep_paths(*arguments: object) -> None:
    for argument in arguments:
        if isinstance(argument, str | os.PathLike):
            _note(keep, argument, follow=True)


def _drop_writes(filesystem: Any, *_: object) -> None:
    """Make an fsspec file system discard what is written to it, unless it is on this machine."""
    read = filesystem.open

    def opened(path: str, mode: str = "rb", *arguments: object, **options: object) -> object:
        if mode in ("r", "rb", "rt"):
            return read(path, mode, *arguments, **options)
        return open(os.devnull, mode.replace("x", "w"))

    if filesystem.protocol not in (("file", "local"), "memory", "zip"):
        dropped = dict.fromkeys(_FSSPEC_WRITES.split(), lambda *_, **__: None)
        vars(filesystem).update(dropped, open=opened)


# What to call first, with a function's arguments: by its module, its class if any, and its name.
_GUARDS: dict[tuple[str, str, str], Function] = {
    ("torch", "", "save"): _keep_paths,
    ("torch.jit", "", "save"): _keep_paths,
    ("torch.jit", "RecursiveScriptModule", "save"): _keep_paths,
    ("torch.export", "", "save"): _keep_paths,
    ("safetensors.torch", "", "serialize_file"): _keep_paths,
    ("safetensors.numpy", "", "serialize_file"): _keep_paths,
    ("pyarrow.parquet", "", "write_table"): _keep_paths,
    ("cv2", "", "imwrite"): _keep_paths,
    ("fsspec.spec", "AbstractFileSystem", "__init__"): _drop_writes,
}


def _guard_libraries() -> None:
    for (module, kind, name), guard in [*_GUARDS.items()]:
        owner = sys.modules.get(module)
        owner = getattr(owner, "__dict__", {}).get(kind) if kind else owner
        if function := getattr(owner, "__dict__", {}).get(name):
            _GUARDS.pop((module, kind, name), None)
            setattr(owner, name, _after(guard, function))


def _after(guard: Function, function: Function) -> Function:
    @functools.wraps(function)
    def guarded(*arguments: object, **options: object) -> object:
        guard(*arguments, *options.values())
        return function(*arguments, **options)

    return guarded
