"""Load a file, a checkpoint or a run, and list a run's checkpoints."""

import warnings
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, Literal

from netwright._collector import collector_paused
from netwright._io.files import StrPath
from netwright._io.storage import locate
from netwright._io.urls import redacted
from netwright.archive._internal import Options
from netwright.errors import ArgumentError, FileError
from netwright.store._archive import Archive
from netwright.store._checkpoint import Checkpoint
from netwright.store._directory import Directory, reading

if TYPE_CHECKING:
    import torch


def load(
    path: StrPath,
    *,
    key: Hashable = None,
    device: "str | int | torch.device | None" = None,
    mmap: bool = False,
    verify: bool = True,
    framework: Literal["torch", "numpy"] | None = None,
    unknown: Literal["error", "keep"] = "error",
) -> Any:
    """Read an archive, a checkpoint or any safetensors file. No code in it is run.

    Args:
        path: A file, a checkpoint's folder, or an fsspec URL. The directory of a run, also the
            Trainer's or Lightning's, stands for its newest whole checkpoint.
        key: Return only this entry of the saved dict, and read only the bytes that it needs.
            In a checkpoint of the Trainer or of Lightning, "model" is the model's state dict.
            Pipeline stages are joined, unless they use one name for different values.
        device: Where to put all tensors. By default each returns to the device that it was saved
            from, so in a job with several ranks give this rank's.
        mmap: Map a local file instead of reading it, which is several times quicker. Writes to the
            tensors never reach the file, but they show it if another program edits it in place.
        verify: Compare the data with its checksums. The header is always checked.
        framework: With "numpy", torch tensors come back as arrays and torch is not needed.
        unknown: With "keep", an object of an unregistered type becomes a placeholder, which has
            its type's `name`, its `version` and its `fields`, and saves again unchanged.

    >>> nw.save({"weight": torch.ones(2), "step": 7}, "state.safetensors")
    >>> nw.load("state.safetensors", key="weight")
    tensor([1., 1.])
    """
    if framework not in (None, "torch", "numpy"):
        raise ArgumentError(f"framework is {framework!r}. Choose 'torch' or 'numpy'.")
    if unknown not in ("error", "keep"):
        raise ArgumentError(f"unknown is {unknown!r}. Choose 'error' or 'keep'.")
    try:
        hash(key)
    except TypeError:
        raise ArgumentError(
            f"key is a {type(key).__name__}. Give one key of the saved dict, such as 'model'."
        ) from None
    as_numpy = framework == "numpy"
    if device is not None:
        device = f"cuda:{device}" if isinstance(device, int) else str(device)
        if as_numpy and device != "cpu":
            raise ArgumentError(f"NumPy arrays cannot go on {device}. Leave out device=.")
    options = Options(device, mmap, verify, as_numpy, keep_unknown=unknown == "keep")

    def read(place: str) -> object:
        with Archive(place) as archive:
            return archive.load(key, options)

    with collector_paused():  # the table is gone before it runs again
        return reading(locate(path), read)


def checkpoints(directory: StrPath) -> list[Checkpoint]:
    """List a run's checkpoints, from the oldest. Only headers are read, and torch is not needed.

    Each has a `step`, a `path`, the `time` when it was written, its `size` in bytes and a dict of
    `metrics`. Named checkpoints are left out, and with a warning those whose header is damaged.

    Args:
        directory: The folder or fsspec URL of a Checkpointer, the Trainer or Lightning.

    >>> with nw.Checkpointer("runs/listed", {"log": {}}, every=1) as run:
    ...     run.step()
    >>> [checkpoint.step for checkpoint in nw.checkpoints("runs/listed")]
    [1]
    """
    place = locate(directory)
    if (run := Directory.at(place)) is None:
        with Archive(place):  # which explains a path that is missing
            raise FileError(f"{place} is one checkpoint. Give the directory of its run.")
    found = run.checkpoints()
    for error in filter(None, (checkpoint.error for checkpoint in found)):
        warnings.warn(redacted(error), stacklevel=2)
    return [checkpoint for checkpoint in found if checkpoint.error is None]
