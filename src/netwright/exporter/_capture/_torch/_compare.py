"""Compare a traced graph with the module that it came from, one batch at a time."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from netwright._onnx.distance import is_float, squared_distance
from netwright._onnx.runtime import Session
from netwright._onnx.walk import is_random
from netwright.errors import ExportError, GraphError
from netwright.exporter._capture._torch._call import FlatCall
from netwright.exporter._capture._torch._sizes._axes import Batch
from netwright.exporter._capture._torch._state import preserving


class Mismatch(NamedTuple):
    """How the graph fails on a batch: it `raises`, or it is wrong."""

    text: str
    raises: bool = False


def expected(call: FlatCall, batch: Batch) -> list[np.ndarray] | None:
    """Return the module's outputs, or None if it does not take the batch. It is left as it was."""
    try:
        with preserving(call):
            return list(call.arrays(batch).values())
    except Exception:
        return None


def shapes_text(call: FlatCall, batch: Batch) -> str:
    named = zip(call.input_names, batch, strict=True)
    return ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in named)


class Comparison:
    def __init__(self, model: ir.Model, call: FlatCall) -> None:
        self._call = call
        self._is_random = any(is_random(model, node) for node in model.graph)
        try:
            self._session = Session(model)
        except GraphError as error:
            raise ExportError(
                f"{type(call.module).__name__} was traced, but {error}\nIf its code asks for a "
                "dtype that the operator lacks, such as float64, use float32 there."
            ) from None

    def mismatch(self, batch: Batch, wanted: Sequence[np.ndarray]) -> Mismatch | None:
        where = shapes_text(self._call, batch)
        try:
            actual = self._session.run(self._call.feeds(batch))
        except GraphError as error:
            return Mismatch(f"fails on {where}: {error}", raises=True)
        if len(actual) != len(wanted):
            return Mismatch(f"is wrong on {where}: it has {len(actual)} outputs, not {len(wanted)}")
        for index, (name, array) in enumerate(actual.items()):
            if (problem := difference(wanted[index], array)) is None:
                continue
            if self._is_random and array.shape == wanted[index].shape:
                again = list(self._call.arrays(batch).values())[index]
                if difference(wanted[index], again) is not None:
                    continue
            return Mismatch(f"is wrong on {where}: output {name!r} {problem}")
        return None


def difference(expected: np.ndarray, actual: np.ndarray) -> str | None:
    """Say how two outputs differ, if by more than two runtimes' floating-point error."""
    if expected.shape != actual.shape:
        return f"has shape {list(actual.shape)}, not {list(expected.shape)}"
    error, reference = squared_distance(expected, actual)
    if not is_float(expected):
        is_close = error <= 0.01 * reference
        return None if is_close else f"differs in {error / reference:.0%} of its elements"
    if np.isinf(error):
        return "has its infinities or NaNs elsewhere"
    tolerance = 2e-2 if expected.dtype == np.float16 else 1e-3
    if error**0.5 <= tolerance * reference**0.5 + 1e-6:
        return None
    return f"is off by {error**0.5:.3g}, where its norm is {reference**0.5:.3g}"
