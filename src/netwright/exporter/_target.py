"""Where an export goes: one ONNX file, which takes its name only once it has been measured."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx
import onnx_ir as ir

from netwright._io.files import check_writable, replacing
from netwright._onnx import storage
from netwright._onnx.index import keep_given_names, original_names
from netwright._onnx.walk import copy_model, nested_graphs
from netwright._wording import size_text
from netwright.errors import ExportError
from netwright.exporter import _lossless, _search
from netwright.exporter._restore import restored
from netwright.exporter._rounding import HALF, Format, Rounded
from netwright.exporter._source import Source
from netwright.exporter._weights import Weight
from netwright.graph._internal import operator_counts


class Target:
    """`stage` writes a candidate aside, as `staged`, and `commit` gives it the real name."""

    def __init__(self, path: Path, source: Source) -> None:
        self.path, self.source = path, source
        self._folder = tempfile.TemporaryDirectory(prefix="netwright-", ignore_cleanup_errors=True)
        self.folder = Path(self._folder.name)
        self.staged = self.folder / "model.onnx"
        self.operators: dict[str, int] = {}

    def close(self) -> None:
        self._folder.cleanup()

    @staticmethod
    def check(path: Path) -> None:
        check_writable(path)

    def usable(self, weights: list[Weight]) -> list[Weight]:
        return weights

    def formats(self, weight: Weight) -> Sequence[Format]:
        return _search.formats_of(weight)

    def format(self, weight: Weight, bits: int) -> Format:
        if bits == 16 and weight.fits_half():
            return HALF
        return weight.format(bits, None if bits >= 8 else 64 if bits > 4 else 32)

    def stage(self, model: ir.Model, chosen: Mapping[Weight, Rounded]) -> int:
        """Write the model with the chosen weights rounded, and return its size."""
        result = restored(model, chosen) if chosen else copy_model(model)
        if chosen:
            _lossless.shrink(result)
        self._unname_nodes(result)
        if not storage.fits_one_file(result):
            raise ExportError(
                f"the weights would take {size_text(storage.weight_bytes(result))}, and an export "
                "is one file below 2 GiB. Pass fewer bits or a larger max_error, or use Net.save."
            )
        self.operators = operator_counts(result)
        # Raw bytes are longer than varints for small int64 values, which can tip a tiny model.
        for only_if_smaller in False, True:
            _lossless.repack(packed := copy_model(result), only_if_smaller=only_if_smaller)
            data = storage.inlined(packed).SerializeToString(deterministic=True)
            if len(data) <= self.source.size:
                break
        else:
            if not chosen and self.source.caffe2 is None and not self.source.notes:
                data = min(data, self._as_it_came().SerializeToString(deterministic=True), key=len)
        return self.staged.write_bytes(data)

    def _as_it_came(self) -> onnx.ModelProto:
        self.operators = operator_counts(self.source.model)
        return storage.inlined(self.source.model)

    def _unname_nodes(self, model: ir.Model) -> None:
        """Leave names only on the nodes that came with one."""
        with original_names(self.source.model):
            named = {node.name for node in self.source.model.graph.all_nodes()}
        keep_given_names(model)
        for graph in nested_graphs(model.graph):
            for node in graph:
                node.name = node.name if node.name in named else ""

    def commit(self) -> None:
        with replacing(self.path) as temporary:
            temporary.write_bytes(self.staged.read_bytes())
