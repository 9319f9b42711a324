"""Compare a traced graph with the module that it came from."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from netwright._onnx.distance import is_float, squared_distance
from netwright._onnx.runtime import Session
from netwright._onnx.walk import is_random
from netwright.errors import ExportError, GraphError
from netwright.exporter._capture._torch._call import FlatCall
from netwright.exporter._capture._torch._sizes._axes import Batch
from netwright.exporter._capture._torch._state import preserving


def expected(call: FlatCall, batch: Batch) -> list[np.ndarray] | None:
    """Return the module's outputs, or None if it does not take the batch. It is left as it was."""
    try:
        with preserving(call):
            return list(call.arrays(batch).values())
    except Exception:
        return None


def compare(
    model: ir.Model, call: FlatCall, samples: Sequence[Batch], probes: Sequence[Batch]
) -> list[str]:
    """Refuse a graph that differs from the module. Return a note if it raises on a probe."""
    try:
        session = Session(model)
    except GraphError as error:
        raise ExportError(
            f"{type(call.module).__name__} was traced, but {error}\nIf its code asks for a "
            "dtype that the operator lacks, such as float64, use float32 there."
        ) from None
    draws = any(is_random(model, node) for node in model.graph)
    notes = []
    for number, batch in enumerate([*samples, *probes]):
        if (wanted := expected(call, batch)) is None:
            continue
        feeds = call.feeds(batch)
        where = ", ".join(f"{name} {list(array.shape)}" for name, array in feeds.items())
        try:
            actual = session.run(feeds)
        except GraphError as error:
            if number < len(samples):
                raise _refusal(f"fails on {where}: {error}") from None
            notes.append(f"the file fails on {where}: {error}")
            continue
        if len(actual) != len(wanted):
            raise _refusal(f"is wrong on {where}: it has {len(actual)} outputs, not {len(wanted)}")
        again = (draws and expected(call, batch)) or wanted
        for (name, array), first, second in zip(actual.items(), wanted, again, strict=True):
            is_noise = draws and array.shape == first.shape and difference(first, second)
            if not is_noise and (problem := difference(first, array)):
                raise _refusal(f"is wrong on {where}: output {name!r} {problem}")
    return notes[:1]


def _refusal(problem: str) -> ExportError:
    return ExportError(
        f"the traced module {problem}. An operator may be translated wrongly, or forward may run "
        "other code while it is traced. Compute that output another way."
    )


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
