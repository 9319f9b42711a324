"""Follow one call of a module with torch's ONNX exporter, or say which line stopped it.

Nothing here compares the graph with the module: that is the caller's job.
"""

import io
import logging
import traceback
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir
import torch
from onnxscript.rewriter import onnx_fusions
from torch import Tensor, nn

from netwright.errors import ExportError
from netwright.exporter._capture._torch import _attention, _axes
from netwright.exporter._capture._torch._tidy import tidy

# What to do, by the first of these phrases that torch's error has.
_REMEDIES = {
    "grouped_mm": 'Call model.set_experts_implementation("batched_mm") first.',
    "No ONNX function": "Compute that with other operators, or move it out of the module.",
    "PackedParams": "PyTorch has quantised it already. Export the float module, with bits=8.",
    "data-dependent": "That depends on a tensor's values, which a graph cannot follow. Write a "
    "branch with torch.where or torch.cond, and pass tensors on without item() or tolist().",
    "": "Make torch.export.export accept the module; the error above this one has the details.",
}


class Traced(NamedTuple):
    """A graph, and for each axis that stayed dynamic the sizes that tracing assumed for it."""

    model: ir.Model
    bounds: dict[_axes.Axis, _axes.Bounds]


def trace(
    call: nn.Module,
    example: Mapping[str, Tensor],
    axes: Sequence[_axes.Axis],
    output_names: Sequence[str],
    opset: int,
) -> Traced:
    """Trace `call(*example.values())`, where `call.module` is the user's module."""
    shapes: list[dict[int, object]] = [{} for _ in example]
    for axis in axes:
        shapes[axis.input][axis.number] = torch.export.Dim.AUTO
    try:
        with quiet(), redirect_stderr(io.StringIO()):  # a failure prints the graph so far
            program = torch.onnx.export(
                call,
                tuple(example.values()),
                dynamic_shapes=(tuple(shapes),),
                input_names=list(example),
                output_names=output_names,
                opset_version=opset,
                custom_translation_table=_attention.translations(opset),
                optimize=False,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise _untraceable(type(call.module).__name__, error) from error
    assert program is not None
    assert program.exported_program is not None
    model = program.model
    symbol_of = _axes.symbols(model, axes)
    ranges = {str(s): r for s, r in program.exported_program.range_constraints.items()}
    bounds = {
        axis: _axes.Bounds(float(ranges[symbol].lower), float(ranges[symbol].upper))
        if symbol in ranges
        else _axes.Bounds()
        for axis, symbol in symbol_of.items()
    }
    _axes.label_symbols(model, symbol_of)
    with quiet():
        tidy(model)
        onnx_fusions.fuse(model)  # into the operators of opset 23 and later
    return Traced(model, bounds)


@contextmanager
def quiet() -> Iterator[None]:
    """Hide torch's remarks on its own internals; comparing with the module is the real check."""
    with ExitStack() as undo, warnings.catch_warnings(action="ignore"):
        for logger in map(logging.getLogger, ["torch.onnx", "torch.fx.experimental", "onnxscript"]):
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield


def _untraceable(name: str, error: BaseException) -> ExportError:
    cause = error.__cause__ or error
    if isinstance(cause, ExportError):
        return ExportError(str(cause))
    root = cause
    while root.__cause__ is not None:
        root = root.__cause__
    first, _, rest = str(root).strip().partition("\n")
    reason = " ".join([first, *rest.splitlines()[: first.endswith(":")]])
    libraries = {Path(torch.__file__).parent, Path(__file__).parents[3]}
    frames = [
        frame
        for frame in traceback.extract_tb(cause.__traceback__)
        if frame.line and libraries.isdisjoint(Path(frame.filename).parents)
    ]
    is_torchs_own = "No ONNX function" in reason or "PackedParams" in reason
    place = "".join(f"\n  {f.filename}:{f.lineno}: {f.line}" for f in frames[-1:])
    remedy = next(remedy for sign, remedy in _REMEDIES.items() if sign in reason)
    return ExportError(
        f"PyTorch cannot trace {name}: {reason}{place * (not is_torchs_own)}\n{remedy}"
    )
