"""What the exports of the three kinds of model share: the request, and the way to a file."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import onnx_ir as ir
from transformers import PreTrainedModel

from netwright._onnx.runtime import Session
from netwright.errors import ExportError, GraphError
from netwright.exporter._capture._source import Source, keeping, size_of
from netwright.exporter._capture._transformers import _folder
from netwright.exporter._capture._transformers._loading._sentences import Steps
from netwright.exporter._capture._transformers._samples import Batch, Processor
from netwright.exporter._capture._transformers._step import Feeds
from netwright.exporter._export import chosen_metric, export_source
from netwright.exporter._search._evaluator import Progress
from netwright.exporter._search._metrics import Metric, MetricFunction, NextTokenKL
from netwright.exporter._search._propose import Goal
from netwright.exporter._write._report import Report

_OPSET = 21  # the first with 4-bit tensors


@dataclass(frozen=True)
class Options:
    """Each is as for `nw.export`. The goal gets its metric once the kind of model is known."""

    goal: Goal
    metric: MetricFunction | Literal["accuracy"] | None
    labels: object
    outputs: Sequence[str] | None
    dynamic_shapes: object
    opset: int | None


@dataclass
class Job:
    model: PreTrainedModel  # the reference copy
    processor: Processor | None
    batches: list[Batch]
    options: Options
    folder: Path  # where the graphs go
    progress: Progress
    notes: list[str]

    @property
    def is_exact(self) -> bool:
        return not self.options.goal.is_lossy

    @property
    def opset(self) -> int:
        return self.options.opset or _OPSET

    @property
    def sentence(self) -> Steps | None:
        found = getattr(self.model, "sentence", None)
        return found if isinstance(found, Steps) else None

    def metric(self, default: Metric, batches: int) -> Metric:
        """Return the user's metric if there is one, on the outputs that the default measures."""
        if self.options.metric is None:
            return default
        metric = chosen_metric(self.options.metric, self.options.labels, batches)
        if isinstance(default, NextTokenKL):
            metric.outputs = default.outputs
        return metric

    def write(
        self,
        graph: ir.Model,
        name: str,
        batches: Sequence[Feeds],
        *,
        timed: Feeds | None = None,
        others: Sequence[Feeds] = (),
        **aims: Any,
    ) -> Report:
        """Export a graph to the file `name`. `aims` replace fields of the goal."""
        graph.producer_name = _folder.PRODUCER
        source = Source(graph, list(batches), size_of(graph), timed=timed, others=others)
        source.is_opset_fixed = self.options.opset is not None
        if self.options.outputs is not None:
            source = keeping(source, self.options.outputs)
        goal = replace(self.options.goal, **aims)
        report = export_source(source, self._file(name), goal, self.progress, time.perf_counter())
        _folder.name_data_file(self._file(name))
        return report

    def _file(self, name: str) -> Path:
        is_q8 = self.options.goal.target.is_downloaded and not self.is_exact
        return self.folder / (_folder.as_q8(name) if is_q8 else name)

    def session(self, graph: ir.Model | str) -> Session:
        """Load a graph, or a file that was written."""
        try:
            return Session(self._file(graph) if isinstance(graph, str) else graph)
        except GraphError as error:
            raise ExportError(f"{type(self.model).__name__} was traced, but {error}") from None
