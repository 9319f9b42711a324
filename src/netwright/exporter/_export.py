"""`export`: check the options, and pass the model through the four stages."""

import logging
import math
import numbers
import time
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from netwright._io.files import StrPath, check_writable
from netwright._io.storage import local_path
from netwright._onnx import storage
from netwright.errors import ArgumentError
from netwright.exporter._capture._source import (
    Source,
    TorchOptions,
    from_torch,
    open_source,
    quantisable,
)
from netwright.exporter._schemes import SCHEMES
from netwright.exporter._search._accuracy import Accuracy
from netwright.exporter._search._evaluator import Progress
from netwright.exporter._search._metrics import Custom, Metric, MetricFunction
from netwright.exporter._search._propose import WIDTHS, Goal, propose
from netwright.exporter._targets import TARGETS
from netwright.exporter._write._destination import Destination
from netwright.exporter._write._report import Report
from netwright.exporter._write._verify import write


def export(
    source: Any,
    path: StrPath,
    *,
    samples: Iterable[Any] | None = None,
    max_error: float | None = None,
    bits: int | None = None,
    optimize: Literal["size", "speed"] = "size",
    target: Literal["cpu", "web", "portable"] = "cpu",
    metric: MetricFunction | Literal["accuracy"] | None = None,
    labels: Iterable[Any] | None = None,
    outputs: Iterable[str] | None = None,
    exclude: Iterable[str] = (),
    dynamic_shapes: Any = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    opset: int | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    progress: Progress | None = None,
) -> Report:
    """Write a module, a `Net` or a model's path as a small file that stock ONNX Runtime runs.

    - With neither `max_error` nor `bits` (2 to 8, or 16) the export is lossless. `max_error`
      chooses a precision for each weight; if it cannot be met, any old file stays.
    - `optimize="size"` gives the smallest file found, which runs as float32 does. `"speed"` gives
      the fastest, which computes in integers where that gains.
    - `target` is where the file will run: `"cpu"` is native ONNX Runtime, `"web"` is
      onnxruntime-web, and `"portable"` is any ONNX runtime, such as OpenVINO.
    - `samples` is an iterable of batches: dicts by input name, or tuples.
    - The error is the worst output's relative L2 distance from the original, or for an output that
      is not floating point the share of elements that differ. `metric(expected, actual)` replaces
      it. It gets lists of output dicts, for all batches or some, and lower is better;
      `expected[i].inputs` is that batch, and `expected[i].index` its place in `samples`.
    - `metric="accuracy"` measures the loss of top-1 accuracy on the first output, so
      `max_error=0.01` is one point. `labels` has an array of class numbers for each batch. Other
      outputs stay within the same number as a relative L2 distance.
    - `outputs` keeps only those outputs, in that order, before anything is measured.
    - `exclude` names weights to keep exact, and takes `*` as a wildcard.
    - `dynamic_shapes`, `input_names` and `output_names` are for a module. It is exported in eval
      mode, and its first axes, and those that vary among the samples, are dynamic.
    - `shapes` gives inputs' shapes where there are no samples: to convert a Caffe2 net, and to
      generate inputs for an estimate of the error.
    - `progress(stage, done, total)` is called as the work goes on.

    A Caffe2 net stays Caffe2 unless `path` ends in `.onnx`. Weights above 2 GiB go to a data file.
    Only a lossless export may replace the file that it reads.

    >>> model = torch.nn.Linear(64, 64)
    >>> report = nw.export(model, "a.onnx", samples=[torch.randn(256, 64)], max_error=0.02)
    >>> report.error <= 0.02 and report.size < report.original_size / 2
    True
    """
    start = time.perf_counter()
    check_options(max_error, bits, optimize, target)
    check_samples(samples is not None, max_error)
    check_metric(metric, samples, labels)
    path = local_path(path)
    if path.suffix.lower() == ".onnx":
        check_writable(path)
    for_torch = TorchOptions(
        dynamic_shapes=dynamic_shapes, input_names=input_names, output_names=output_names
    )
    kept = None if outputs is None else names_in(outputs)
    origin = open_source(source, samples, shapes or {}, opset, kept, for_torch)
    measure = chosen_metric(metric, labels, len(origin.batches))
    goal = Goal(TARGETS[target], max_error, bits, optimize, measure, names_in(exclude))
    # A file that computes just what its source does may take that one's place, as `Net.save` may.
    is_other = goal.is_lossy or kept is not None or origin.original or origin.was_bfloat16
    inputs = origin.files if is_other else list(storage.data_files(origin.model))
    _destination_for(origin, path).check(path, inputs)
    return export_source(origin, path, goal, progress, start)


def _destination_for(source: Source, path: Path) -> type[Destination]:
    if source.caffe2 is None or path.suffix.lower() == ".onnx":
        return Destination
    from netwright.exporter._write._caffe2 import Caffe2Destination

    return Caffe2Destination


def export_source(
    source: Source, path: Path, goal: Goal, progress: Progress | None, start: float
) -> Report:
    """Pass what was captured through the other three stages."""
    source = quantisable(source, goal.optimize) if goal.is_lossy else source
    destination = _destination_for(source, path)(path, source)
    progress = progress or (lambda stage, done, total: None)
    proposal = propose(source, destination.schemes(goal), goal, progress)
    report = write(proposal, destination, progress)
    logging.getLogger("netwright").info(
        "exported %s (%s bytes, %.1f s)", path, f"{report.size:,}", time.perf_counter() - start
    )
    for doubt in proposal.doubts:
        warnings.warn(f"{path}: {doubt}.", stacklevel=3)
    return report


def names_in(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def check_options(max_error: object, bits: object, optimize: object, target: object) -> None:
    if not isinstance(target, str) or target not in TARGETS:
        raise ArgumentError(f"target is {target!r}. Choose from {list(TARGETS)}.")
    if max_error is not None and bits is not None:
        raise ArgumentError(
            "both max_error and bits are given. Give a budget or a width, not both."
        )
    if bits is not None and (not isinstance(bits, numbers.Integral) or bits not in WIDTHS):
        raise ArgumentError(f"bits is {bits!r}. Choose from 2 to 8, or 16.")
    if max_error is not None and not (
        isinstance(max_error, numbers.Real) and 0 <= float(max_error) < math.inf
    ):
        raise ArgumentError(f"max_error is {max_error!r}. Give a number from 0 up, such as 0.02.")

    if not isinstance(optimize, str) or optimize not in SCHEMES:
        raise ArgumentError(f'optimize is {optimize!r}. Choose "size" or "speed".')
    if optimize == "speed" and max_error is None and bits is None:
        raise ArgumentError(
            'optimize="speed" trades accuracy for time. Give max_error with samples, or bits=8.'
        )


def check_samples(has_samples: bool, max_error: float | None) -> None:
    if max_error is not None and not has_samples:
        raise ArgumentError("max_error needs samples to measure on. Give some real inputs.")


def check_metric(metric: object, samples: object, labels: object) -> None:
    is_accuracy = isinstance(metric, str) and metric == "accuracy"
    if metric is not None and not callable(metric) and not is_accuracy:
        raise ArgumentError(
            f'metric is {metric!r}. Give "accuracy", or a function of (expected, actual).'
        )
    if metric is not None and samples is None:
        raise ArgumentError("metric needs samples to measure on. Give some real inputs.")
    if is_accuracy and labels is None:
        raise ArgumentError('metric="accuracy" needs labels. Give one array for each batch.')
    if labels is not None and not is_accuracy:
        raise ArgumentError('labels are only for metric="accuracy". Pass that, or leave them out.')


def chosen_metric(metric: object, labels: object, batches: int) -> Metric:
    if labels is not None:
        return Accuracy(_checked_labels(labels, batches))
    return Custom(metric) if callable(metric) else Metric()


def _checked_labels(labels: object, batches: int) -> list[np.ndarray]:
    if not isinstance(labels, Iterable) or isinstance(labels, str | Mapping):
        raise ArgumentError(
            f"labels is a {type(labels).__name__}. Give a list with one array for each batch."
        )
    found = [np.asarray(from_torch(item)) for item in labels]
    if len(found) != batches:
        raise ArgumentError(
            f"labels has {len(found):,} items, but samples has {batches:,}. Give one array of "
            "labels for each batch."
        )
    for number, array in enumerate(found):
        if array.dtype.kind not in "biuf" or (array != np.rint(array)).any():
            raise ArgumentError(f"labels[{number}] is {array.dtype}. Give whole class numbers.")
    return [array.astype(np.int64) for array in found]
