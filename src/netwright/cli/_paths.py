"""What kind of file a path holds, and opening or saving a net of either kind."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import netwright
from netwright._io.files import read_head
from netwright.errors import ArgumentError, FileError

if TYPE_CHECKING:
    from netwright.graph import Net

Kind = Literal["archive", "pickle", "onnx", "caffe2"]

DESCRIPTIONS: dict[Kind, str] = {
    "archive": "an archive",
    "pickle": "a PyTorch pickle",
    "onnx": "an ONNX model",
    "caffe2": "a Caffe2 net",
}
_KIND_OF_SUFFIX: dict[str, Kind] = {
    ".safetensors": "archive",
    ".onnx": "onnx",
    ".pb": "caffe2",
    ".pbtxt": "caffe2",
}


def kind_of(path: Path) -> Kind:
    """Tell a file's kind by its first bytes, or by its suffix where those are damaged."""
    if path.is_dir():
        if any(path.glob("predict_net.pb*")):
            return "caffe2"
        if path.suffix == ".safetensors":  # a sharded checkpoint
            return "archive"
        raise FileError(
            f"{path} is a folder with no Caffe2 predict_net.pb in it. Give the path of a file."
        )
    head = read_head(path)
    if head[4:9] == b"\0\0\0\0{":
        return "archive"
    if head.startswith((b"PK\x03\x04", b"\x80\x02")) and path.suffix != ".npz":
        return "pickle"
    if head[0] == 0x08 and path.suffix != ".safetensors":  # ONNX opens with its IR version
        return "onnx"
    if path.suffix in _KIND_OF_SUFFIX:
        return _KIND_OF_SUFFIX[path.suffix]
    raise FileError(
        f"{path} is not an archive, a PyTorch file, an ONNX model or a Caffe2 net. Check the path."
    )


def load_net(path: Path) -> "Net":
    """Open an ONNX model, a Caffe2 folder or one Caffe2 net file."""
    return netwright.Net.load(path) if require_net(path) == "onnx" else netwright.caffe2.load(path)


def require_net(path: Path) -> Kind:
    if (kind := kind_of(path)) not in ("onnx", "caffe2"):
        raise FileError(
            f"{path} is {DESCRIPTIONS[kind]}, which holds no graph. "
            "Give an ONNX model or a Caffe2 net."
        )
    return kind


def save_net(net: "Net", path: Path) -> None:
    from netwright.graph._internal import dialect_of

    if dialect_of(net.ir).is_onnx:
        net.save(path)
    else:
        netwright.caffe2.save(net, path)


def check_distinct(output: Path, *inputs: Path) -> None:
    """Refuse an output that would replace one of the command's inputs."""
    for source in inputs:
        if os.path.exists(output) and os.path.exists(source) and output.samefile(source):
            raise ArgumentError(
                f"the output {output} is the same as the input {source}. Choose another output."
            )
