"""Save and load."""

from typing import Any, Literal

from netwright._io.files import StrPath
from netwright._io.storage import is_folder, locate
from netwright.archive._decode import Decoder
from netwright.archive._encode import Snapshot, collector_paused
from netwright.archive._reader import Reader
from netwright.archive._sharded import INDEX, TAG, Shards
from netwright.errors import ArgumentError


def save(obj: object, path: StrPath) -> None:
    """Write any graph of registered objects as one checksummed safetensors file.

    The file takes its name only once it is whole and on the disk, so a kill, a full disk or an
    unsavable object leaves an old file as it was.

    Args:
        obj: What to save. Shared objects, cycles and shared memory are kept.
        path: A file, or an fsspec URL such as `s3://bucket/key`.
    """
    if not hasattr(path, "__fspath__") and not isinstance(path, str):
        raise ArgumentError(f"path is a {type(path).__name__}. Call save(obj, path) with a path.")
    Snapshot(obj).write(locate(path))


def load(
    path: StrPath,
    *,
    key: Any = None,
    device: Any = None,
    mmap: bool = False,
    verify: bool = True,
    framework: Literal["torch", "numpy"] | None = None,
    unknown: Literal["error", "keep"] = "error",
) -> Any:
    """Read an archive, a sharded checkpoint or any safetensors file. No code in it is run.

    Args:
        path: A file, a sharded checkpoint's folder, or an fsspec URL.
        key: Return only this entry of the saved dict, and read only the bytes that it needs.
        device: Where to put all tensors. By default each returns to where it was.
        mmap: Map a local file instead of reading it. Writes to the tensors never reach the file.
        verify: Compare the data with its checksums. The header is always checked.
        framework: With "numpy", torch tensors come back as arrays and torch is not needed.
        unknown: With "keep", an object of an unregistered type becomes a placeholder, which has
            its type's `name`, its `version` and its `fields`, and saves again unchanged.
    """
    if framework not in (None, "torch", "numpy"):
        raise ArgumentError(f"framework is {framework!r}. Choose 'torch' or 'numpy'.")
    if unknown not in ("error", "keep"):
        raise ArgumentError(f"unknown is {unknown!r}. Choose 'error' or 'keep'.")
    as_numpy = framework == "numpy"
    if device is not None:
        device = f"cuda:{device}" if isinstance(device, int) else str(device)
        if as_numpy and device != "cpu":
            raise ArgumentError(f"NumPy arrays cannot go on {device}. Leave out device=.")
    options = {"mmap": mmap, "verify": verify, "as_numpy": as_numpy}
    with collector_paused():  # the table is gone before it runs again
        return _read(locate(path), key, device, keep_unknown=unknown == "keep", **options)


def _read(place: str, key: Any, device: str | None, **options: bool) -> Any:
    with (
        open_archive(place) as reader,
        Shards(place, as_numpy=options["as_numpy"], verify=options["verify"]) as shards,
        reader.checked(),
    ):
        item = reader.root if key is None else reader.select(key)
        overrides = {TAG: shards.merging(device)} if reader.path != place else {}
        return Decoder(reader, item, overrides, device=device, **options).decode()


def open_archive(path: str) -> Reader:
    """Open an archive, or the index of a sharded checkpoint."""
    is_sharded = path.rstrip("/").endswith(".safetensors") and is_folder(path)
    return Reader(f"{path}/{INDEX}" if is_sharded else path)
