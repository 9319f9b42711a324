"""Save and load."""

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, Literal

from netwright._io.files import StrPath
from netwright._io.storage import locate
from netwright.archive._arrays import Options
from netwright.archive._encode import Snapshot, collector_paused
from netwright.archive._open import Archive, is_run
from netwright.archive._run import naming_dependents, newest_whole, retried
from netwright.errors import ArgumentError

if TYPE_CHECKING:
    import torch


def save(obj: object, path: StrPath) -> None:
    """Write any graph of registered objects as one checksummed safetensors file.

    The file takes its name only once it is whole and on the disk, so a kill, a full disk or an
    unsavable object leaves an old file as it was.

    Args:
        obj: What to save. Shared objects, cycles and shared memory are kept.
        path: A file, or an fsspec URL such as `s3://bucket/key`.

    >>> nw.save({"weight": torch.ones(2), "step": 7}, "state.safetensors")
    """
    place = _checked(path, "save(obj, path)")
    Snapshot(obj).write(place)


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
        path: A file, a sharded checkpoint's folder, or an fsspec URL. A run's directory stands
            for its newest whole checkpoint.
        key: Return only this entry of the saved dict, and read only the bytes that it needs.
        device: Where to put all tensors. By default each returns to where it was.
        mmap: Map a local file instead of reading it. Writes to the tensors never reach the file.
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

    place = _checked(path, "load(path)")
    with collector_paused():  # the table is gone before it runs again
        if is_run(place):
            return newest_whole(place, read)
        with naming_dependents(place):
            return retried(lambda: read(place))


def _checked(path: StrPath, call: str) -> str:
    if not hasattr(path, "__fspath__") and not isinstance(path, str):
        raise ArgumentError(f"path is a {type(path).__name__}. Call {call} with a path.")
    return locate(path)
