"""Export a Caffe2 net. It is measured as ONNX, and may be written as Caffe2 again."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from netwright import caffe2
from netwright._io.files import check_writable
from netwright._onnx.walk import name_of, opset_of
from netwright.caffe2 import _internal as caffe2_internal
from netwright.errors import ArgumentError
from netwright.exporter._rounding import Format, Rounded
from netwright.exporter._source import Shapes, Source
from netwright.exporter._target import Target
from netwright.exporter._weights import Weight
from netwright.graph import Net
from netwright.graph._internal import operator_counts


def caffe2_source(
    net: Net, batches: list[dict[str, Any]], shapes: Shapes, opset: int | None
) -> Source:
    converted = caffe2_internal.convert(
        net.ir, caffe2_internal.declared(net.ir, batches, shapes), opset
    )
    with tempfile.TemporaryDirectory(prefix="netwright-") as folder:
        return Source(converted.ir, batches, _write(net, Path(folder)), caffe2=net)


def _write(net: Net, folder: Path) -> int:
    caffe2.save(net, folder)
    return sum(file.stat().st_size for file in folder.glob("*_net.pb"))


class Caffe2Target(Target):
    """A folder with both nets. Weights are bytes with a scale for each channel."""

    @staticmethod
    def check(path: Path) -> None:
        if not path.is_dir():
            check_writable(path)
        if path.is_file() or path.suffix in (".pb", ".pbtxt"):
            raise ArgumentError(
                f"{path} is a file's path. Give a folder, or a path ending in .onnx."
            )

    def usable(self, weights: list[Weight]) -> list[Weight]:
        assert self.source.caffe2 is not None
        names = caffe2_internal.roundable(self.source.caffe2.ir)
        return [weight for weight in weights if weight.name in names]

    def formats(self, weight: Weight) -> Sequence[Format]:
        return [weight.format(8)]

    def format(self, weight: Weight, bits: int) -> Format:
        if bits != 8:
            raise ArgumentError(
                f"bits is {bits}, but Caffe2 restores only 8-bit weights. Pass 8, or export to a "
                "path ending in .onnx."
            )
        return weight.format(8)

    def stage(self, model: ir.Model, chosen: Mapping[Weight, Rounded]) -> int:
        assert self.source.caffe2 is not None
        rounded = {
            weight.name: caffe2_internal.Rounded(
                weight.array(found.codes).astype(np.int8),
                found.scales.astype(np.float32).ravel(),
                weight.is_transposed,
            )
            for weight, found in chosen.items()
        }
        size = _write(Net(caffe2_internal.shrunk(self.source.caffe2.ir, rounded)), self.folder)
        self._written = caffe2.load(self.folder)
        self.operators = operator_counts(self._written.ir)
        inputs: caffe2_internal.Declared = {
            name_of(value): (
                value.dtype or ir.DataType.FLOAT,
                [dim if isinstance(dim, int) else str(dim) for dim in value.shape or ()],
            )
            for value in self.source.model.graph.inputs
        }
        caffe2_internal.convert(self._written.ir, inputs, opset_of(self.source.model)).save(
            self.staged
        )
        return size

    def commit(self) -> None:
        caffe2.save(self._written, self.path)
