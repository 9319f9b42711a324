"""Save an object graph."""

from netwright._io.files import StrPath
from netwright._io.storage import locate
from netwright.archive._encode import Snapshot


def save(obj: object, path: StrPath) -> None:
    """Write any graph of registered objects as one checksummed safetensors file.

    The file takes its name only once it is whole and on the disk, so a kill, a full disk or an
    unsavable object leaves an old file as it was.

    Args:
        obj: What to save. Shared objects, cycles and shared memory are kept.
        path: A file, or an fsspec URL such as `s3://bucket/key`.

    >>> nw.save({"weight": torch.ones(2), "step": 7}, "state.safetensors")
    """
    place = locate(path)
    Snapshot(obj).write(place)
