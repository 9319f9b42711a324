"""Adopt a run that Lightning's own plugin has saved. Lightning itself is not imported."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from netwright._io.kinds import kind_of
from netwright.archive import save
from netwright.archive._internal import read_pickle
from netwright.errors import CheckpointError, MissingFileError
from netwright.store._internal import Directory

KEY = "netwright"  # of what ExactResume adds to a checkpoint
VERSION = 3
ADOPTED = "adopted.ckpt"

_NOT_HELD = [
    "the order of the samples: the epoch goes on at the same batch, in nw.DataLoader's order",
    "the state of the random number generators",
    "gradients within an accumulation",
    "the running sums of this epoch's logged metrics",
]


def adopt(run: str) -> tuple[str, list[str]] | None:
    """Add an archive with the newest checkpoint. Return its path, and what the pickle lacked.

    `run` is the folder of the checkpoints, or `default_root_dir` above it.
    """
    if (place := newest_version(run)) is None:
        return None
    folder = Path(place)
    files = sorted(folder.glob("[!.]*.ckpt"), key=_age, reverse=True)
    if ours := [file for file in files if kind_of(file) == "archive"]:
        raise CheckpointError(
            f"{ours[0]} is an archive already, so there is nothing to adopt. Continue the run with "
            'ckpt_path="last".'
        )
    for file in files:
        checkpoint: Any = read_pickle(str(file))
        if isinstance(checkpoint, dict) and "optimizer_states" in checkpoint:
            checkpoint[KEY] = {
                "version": VERSION,
                "adopted": file.name,
                "in_validation": False,
                "reloaded": checkpoint["epoch"],
                "shared": [],
            }
            save(checkpoint, folder / ADOPTED)
            return str(folder / ADOPTED), _NOT_HELD
    raise CheckpointError(
        f"The checkpoints in {folder} hold only weights. Load them into the module, and start a "
        "new run in another folder."
    )


def newest_version(root: str) -> str | None:
    """Return the folder that has a run's checkpoints: `root`, or its newest `version_N`'s."""
    with suppress(MissingFileError):
        if (run := Directory.at(root)) is not None and run.kind == "lightning":
            return run.place
    return None


def _age(file: Path) -> tuple[bool, int, float]:
    """Order by name where that tells, since a copy of a folder has other times."""
    step = re.search(r"step=(\d+)", file.name)
    return file.name.startswith("last"), int(step[1]) if step else 0, file.stat().st_mtime
