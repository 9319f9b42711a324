"""A Caffe2 net is measured as ONNX."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

from netwright import caffe2
from netwright.caffe2 import _internal as caffe2_internal
from netwright.graph import Net


def lowered(
    net: Net,
    batches: Sequence[Mapping[str, Any]],
    shapes: Mapping[str, Sequence[int]],
    opset: int | None,
) -> tuple[ir.Model, int]:
    """Return the net as ONNX, and the bytes of its own files."""
    declared = caffe2_internal.declared(net.ir, batches, shapes)
    with tempfile.TemporaryDirectory(prefix="netwright-") as folder:
        return caffe2_internal.convert(net.ir, declared, opset).ir, saved_size(net, Path(folder))


def saved_size(net: Net, folder: Path) -> int:
    caffe2.save(net, folder)
    return sum(file.stat().st_size for file in folder.glob("*_net.pb"))
