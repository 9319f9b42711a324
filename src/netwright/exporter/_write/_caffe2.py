"""Write a Caffe2 net as Caffe2 again. What is measured is the written net, converted to ONNX."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from netwright import caffe2
from netwright._io.files import check_writable
from netwright._io.outputs import check_outputs
from netwright._onnx import storage
from netwright._onnx.walk import name_of, opset_of
from netwright.caffe2 import _internal as caffe2_internal
from netwright.errors import ArgumentError
from netwright.exporter._capture._caffe2 import saved_size
from netwright.exporter._schemes._caffe2 import caffe2_scheme, check_caffe2_options
from netwright.exporter._schemes._codes import Codes
from netwright.exporter._schemes._scheme import Quantised, Scheme
from netwright.exporter._schemes._weights import Weight
from netwright.exporter._search._propose import Goal, Proposal
from netwright.exporter._write._destination import Destination, Staged
from netwright.graph import Net
from netwright.graph._internal import operator_counts


class Caffe2Destination(Destination):
    """A folder with both nets. Weights are bytes with a scale for each channel."""

    @staticmethod
    def check(path: Path, inputs: Sequence[Path]) -> None:
        check_outputs(caffe2_internal.files_for(path), inputs)
        if not path.is_dir():
            check_writable(path)
        if path.is_file() or path.suffix.lower() in (".pb", ".pbtxt", ".prototxt"):
            raise ArgumentError(
                f"{path} is a file's path. Give a folder, or a path ending in .onnx."
            )

    def schemes(self, goal: Goal) -> list[type[Scheme]]:
        assert self.source.caffe2 is not None
        check_caffe2_options(goal.bits, goal.optimize)
        return [caffe2_scheme(caffe2_internal.quantisable(self.source.caffe2.ir))]

    def stage(self, proposal: Proposal, chosen: Mapping[Weight, Quantised], folder: Path) -> Staged:
        assert self.source.caffe2 is not None
        stored = {
            weight.name: caffe2_internal.ByteWeight(
                weight.array(found.codes).astype(np.int8),
                found.scales.astype(np.float32).ravel(),
                weight.is_transposed,
            )
            for weight, found in chosen.items()
            if isinstance(found, Codes)
        }
        size = saved_size(Net(caffe2_internal.shrunk(self.source.caffe2.ir, stored)), folder)
        written = caffe2.load(folder)
        file = folder / "model.onnx"
        inputs: caffe2_internal.Declared = {
            name_of(value): (
                value.dtype or ir.DataType.FLOAT,
                [dim if isinstance(dim, int) else str(dim) for dim in value.shape or ()],
            )
            for value in self.source.model.graph.inputs
        }
        caffe2_internal.convert(written.ir, inputs, opset_of(self.source.model)).save(file)
        storage.add_files(written.ir, self.source.files)
        counts = operator_counts(written.ir)
        return Staged(file, size, counts, lambda: caffe2.save(written, self.path))
