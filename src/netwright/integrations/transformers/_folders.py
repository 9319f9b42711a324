"""A Trainer's checkpoint folders. One counts only once our archive, written last, is in it.

With `save_on_each_node`, one rank of each node writes. The nodes may or may not share a disk.
"""

import os
import re
import shutil
from pathlib import Path

from netwright._io.files import sync_file, sync_folder
from netwright.checkpoint._internal import Group
from netwright.errors import CheckpointError

ARCHIVE = "resume.safetensors"
_FOLDER = re.compile(r"(replaced-)?checkpoint-(\d+)")


def latest(run: Path, group: Group) -> Path | None:
    """Return the newest checkpoint that is whole on every rank: ours, or the stock Trainer's."""
    folders = [(m, f) for f in run.glob("*checkpoint-*") if (m := _FOLDER.fullmatch(f.name))]
    whole = {
        int(match[2]): folder
        for match, folder in sorted(folders, key=lambda found: not found[0][1])
        if any((folder / name).exists() for name in (ARCHIVE, "scheduler.pt"))
    }
    seen = group.each(lambda: (set(whole), bool(folders)))
    if common := set.intersection(*(steps for steps, _ in seen)):
        return whole[max(common)]
    without = [rank for rank, (_, has_folders) in enumerate(seen) if not has_folders]
    if without and any(steps for steps, _ in seen):
        raise CheckpointError(
            f"{run} has checkpoints, but not where ranks {without} run. Copy it to every node, "
            "and share it among them or set save_on_each_node=True."
        )
    return None


def clear(folder: Path) -> None:
    """Make room for a checkpoint. A whole one of the same step is kept aside meanwhile."""
    if (folder / ARCHIVE).exists():
        shutil.rmtree(aside := folder.with_name(f"replaced-{folder.name}"), ignore_errors=True)
        os.rename(folder, aside)
    shutil.rmtree(folder, ignore_errors=True)


def remove_replaced(run: Path) -> None:
    for aside in run.glob("replaced-checkpoint-*"):
        shutil.rmtree(aside)


def make_durable(folder: Path) -> None:
    for path in folder.rglob("*"):
        (sync_file if path.is_file() else sync_folder)(path)
    sync_folder(folder.parent)
