"""What the exports of the three kinds of model share: the request, and the way to a file."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir
from transformers import PreTrainedModel

from netwright._onnx.runtime import Session
from netwright.errors import ExportError, GraphError
from netwright.exporter._capture._transformers import _folder
from netwright.exporter._capture._transformers._samples import Batch, Processor
from netwright.exporter._capture._transformers._step import Feeds
from netwright.exporter._export import export_graph
from netwright.exporter._search._evaluator import Progress
from netwright.exporter._search._metrics import Metric
from netwright.exporter._write._report import Report


@dataclass
class Job:
    model: PreTrainedModel  # the reference copy
    processor: Processor | None
    batches: list[Batch]
    max_error: float | None
    bits: int | None
    optimize: str
    folder: Path  # where the graphs go
    progress: Progress
    notes: list[str] = field(default_factory=list)

    @property
    def is_exact(self) -> bool:
        return self.max_error is None and self.bits is None

    def write(
        self,
        graph: ir.Model,
        name: str,
        batches: Sequence[Feeds],
        metric: Metric,
        max_error: float | None,
        timed: Feeds | None = None,
    ) -> Report:
        report = export_graph(
            graph,
            self.folder / name,
            batches=batches,
            timed=timed,
            metric=metric,
            max_error=max_error,
            bits=self.bits,
            optimize=self.optimize,
            progress=self.progress,
        )
        _folder.name_data_file(self.folder / name)
        return report

    def session(self, graph: ir.Model | str) -> Session:
        """Load a graph, or a file that was written."""
        try:
            return Session(self.folder / graph if isinstance(graph, str) else graph)
        except GraphError as error:
            raise ExportError(f"{type(self.model).__name__} was traced, but {error}") from None
