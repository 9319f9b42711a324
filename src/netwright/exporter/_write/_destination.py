"""Where an export goes: an ONNX file, which takes its name only once it has been measured.

Weights above 2 GiB go to a data file beside it.
"""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from netwright._io.files import check_writable
from netwright._io.outputs import check_outputs
from netwright._onnx import storage
from netwright._onnx.index import keep_given_names, original_names
from netwright._onnx.walk import copy_model, nested_graphs
from netwright.exporter import _bfloat16, _lossless
from netwright.exporter._capture._source import Source, size_of
from netwright.exporter._schemes import SCHEMES
from netwright.exporter._schemes._scheme import Quantised, Scheme
from netwright.exporter._schemes._weights import Weight
from netwright.exporter._search._propose import Goal, Proposal
from netwright.exporter._write import _one_file
from netwright.graph._internal import operator_counts


@dataclass(frozen=True)
class Staged:
    """A candidate that is written aside. `commit` gives it the real name."""

    file: Path  # as ONNX
    size: int
    operators: dict[str, int]
    commit: Callable[[], object]
    mapped: Path | None = None  # a large file's graph and weights, laid out to be run from disk


class Destination:
    def __init__(self, path: Path, source: Source) -> None:
        self.path = path
        self.source = source

    @staticmethod
    def check(path: Path, inputs: Sequence[Path]) -> None:
        check_outputs([path], inputs)
        check_writable(path)

    def schemes(self, goal: Goal) -> list[type[Scheme]]:
        kernels = goal.target.kernels | {None}
        return [scheme for scheme in SCHEMES[goal.optimize] if scheme.kernel in kernels]

    def stage(self, proposal: Proposal, chosen: Mapping[Weight, Quantised], folder: Path) -> Staged:
        """Write the model with the chosen weights quantised."""
        result = proposal.candidates.rewritten(chosen) if chosen else copy_model(proposal.lossless)
        if chosen:
            _lossless.shrink(result)
            for fuse in proposal.goal.target.fusions[proposal.goal.optimize]:
                fuse(result)
        if self.source.was_bfloat16:
            _bfloat16.store_narrow(result)
        self._unname_nodes(result)
        file = folder / "model.onnx"
        operators = operator_counts(result)
        if not storage.fits_one_file(result):
            storage.write(result, file := folder / self.path.name)  # it names its data file
            written = storage.read(file)
            storage.add_files(written, self.source.files)
            size = size_of(written, file)
            return Staged(file, size, operators, lambda: storage.write(written, self.path))
        # Raw bytes are longer than varints for small int64 values, which can tip a tiny model.
        for only_if_smaller in False, True:
            _lossless.repack(packed := copy_model(result), only_if_smaller=only_if_smaller)
            size = _one_file.write(packed, file)
            if size <= self.source.size:
                break
        else:
            if not chosen and self.source.caffe2 is None:
                as_it_came = storage.inlined(self.source.model).SerializeToString(
                    deterministic=True
                )
                if len(as_it_came) < size:
                    size = file.write_bytes(as_it_came)
                    operators = operator_counts(self.source.model)
        mapped = None
        if not storage.is_light(packed):  # ONNX Runtime would hold the one file twice over
            mapped = Path(tempfile.mkdtemp(dir=folder.parent), file.name)
            storage.write(packed, mapped, is_scratch=True)
        return Staged(file, size, operators, lambda: self._commit(file), mapped)

    def _commit(self, file: Path) -> None:
        storage.write_bytes(np.memmap(file, mode="r").data, self.path, self.source.files)

    def _unname_nodes(self, model: ir.Model) -> None:
        """Leave names only on the nodes that came with one."""
        with original_names(self.source.model):
            named = {node.name for node in self.source.model.graph.all_nodes()}
        keep_given_names(model)
        for graph in nested_graphs(model.graph):
            for node in graph:
                node.name = node.name if node.name in named else ""
