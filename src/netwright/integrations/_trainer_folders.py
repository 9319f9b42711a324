"""A Trainer's checkpoint folders. One counts only once our archive, written last, is in it."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from netwright._io.files import sync_file, sync_folder

ARCHIVE = "resume.safetensors"
_FOLDER = re.compile(r"(replaced-)?checkpoint-(\d+)")


def latest(run: Path) -> Path | None:
    """Return the newest whole checkpoint: ours, or one that the stock Trainer pickled."""
    found = {
        (int(match[2]), not match[1]): folder
        for folder in run.glob("*checkpoint-*")
        if (match := _FOLDER.fullmatch(folder.name))
        and any((folder / name).exists() for name in (ARCHIVE, "scheduler.pt"))
    }
    return found[max(found)] if found else None


@contextmanager
def rewriting(folder: Path) -> Iterator[None]:
    """Keep a checkpoint of the same step aside until the new one is whole."""
    if (folder / ARCHIVE).exists():
        shutil.rmtree(aside := folder.with_name(f"replaced-{folder.name}"), ignore_errors=True)
        os.rename(folder, aside)
    shutil.rmtree(folder, ignore_errors=True)
    yield
    for aside in folder.parent.glob("replaced-checkpoint-*"):
        shutil.rmtree(aside)


def make_durable(folder: Path) -> None:
    for path in folder.rglob("*"):
        (sync_file if path.is_file() else sync_folder)(path)
    sync_folder(folder.parent)
