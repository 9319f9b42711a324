"""What kind of file a path holds, and opening or saving a net of either kind."""

import logging
import os
import time
from pathlib import Path
from typing import TYPE_CHECKING

from netwright._io import kinds
from netwright._io.kinds import DESCRIPTIONS, Kind
from netwright._io.outputs import check_outputs
from netwright._io.storage import listing, look_up
from netwright.errors import FileError

if TYPE_CHECKING:
    from netwright.graph import Net

_log = logging.getLogger("netwright")


def kind_of(path: Path) -> Kind:
    """Tell what a path holds, and refuse what no command reads."""
    if (kind := kinds.kind_of(path)) in ("folder", "unknown", "npz"):
        raise FileError(f"{path} is {DESCRIPTIONS[kind]}. Check the path.")
    if kind == "pickle" and kinds.is_torchscript(path):
        raise FileError(
            f"{path} is a TorchScript module, and loading it runs its code. If you trust it, open "
            "it in Python with torch.jit.load, and pass the module to nw.export or its "
            "state_dict() to nw.save."
        )
    return kind


def load_net(path: Path, *outputs: Path) -> "Net":
    """Open an ONNX model or a Caffe2 net, and refuse `outputs` that would replace its files."""
    from netwright._onnx.storage import files_of

    if (kind := require_net(path)) == "onnx":
        from netwright.graph import Net

        net = Net.load(path)
    else:
        from netwright.caffe2 import load
        from netwright.caffe2._internal import files_for

        net = load(path)
        outputs = tuple(file for output in outputs for file in files_for(output))
    check_outputs(outputs, files_of(net.ir))
    log_read(path, kind)
    return net


def require_net(path: Path) -> Kind:
    if (kind := kind_of(path)) not in ("onnx", "caffe2"):
        raise FileError(
            f"{path} is {DESCRIPTIONS[kind]}, which holds no graph. "
            "Give an ONNX model or a Caffe2 net."
        )
    return kind


def save_net(net: "Net", path: Path) -> None:
    from netwright.graph._internal import dialect_of

    began = time.monotonic()
    if dialect_of(net.ir).is_onnx:
        net.save(path)
    else:
        from netwright.caffe2 import save

        save(net, path)
    log_write(str(path), began)


def log_read(path: object, kind: Kind) -> None:
    _log.info("read %s (%s)", path, DESCRIPTIONS[kind])


def log_write(path: str, began: float) -> int:
    """Log the size of a file or a folder that was written, and return it."""
    items = listing(path).values() if os.path.isdir(path) else [look_up(path)]
    size = sum(item.size for item in items if item)
    _log.info("wrote %s (%d bytes, %.2f seconds)", path, size, time.monotonic() - began)
    return size
