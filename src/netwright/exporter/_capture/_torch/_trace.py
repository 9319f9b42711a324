"""Follow one call of a module with torch's ONNX exporter, or say which line stopped it.

Nothing here compares the graph with the module: that is the caller's job.
"""

import io
import logging
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from onnxscript.rewriter import onnx_fusions
from torch import Tensor, nn

from netwright._private.torch.export import cached_translations, newest_opset
from netwright.errors import ArgumentError, ExportError
from netwright.exporter._capture._torch._evaluation import substituting
from netwright.exporter._capture._torch._operators import translations
from netwright.exporter._capture._torch._sizes._axes import Axis, Batch, Sizes, label_symbols
from netwright.exporter._capture._torch._sizes._guards import Guards, Recorder
from netwright.exporter._capture._torch._stand_ins import standing_in
from netwright.exporter._capture._torch._state import Writes, preserving
from netwright.exporter._capture._torch._tidy import tidy

OLDEST_OPSET = 18  # torch writes no older one, and converts down only by luck
# What to do, by the first of these phrases that torch's error has.
_REMEDIES = {
    "grouped_mm": 'Call model.set_experts_implementation("batched_mm") first.',
    "No ONNX function": "Compute that with other operators, or move it out of the module.",
    "PackedParams": "PyTorch has quantised it already. Export the float module, with bits=8.",
    "data-dependent": "That depends on a tensor's values, which a graph cannot follow. Write a "
    "branch with torch.where or torch.cond, and pass tensors on without item() or tolist().",
    "found a fake tensor": "A tensor's .data is written in forward. Take state as an argument.",
    "": "Make torch.export.export accept the module; the error above this one has the details.",
}


class Traced(NamedTuple):
    """The graph of one path through a module, and the guards under which it is right."""

    model: ir.Model
    guards: Guards
    example: Batch
    sizes: Sizes  # at which the module takes this path


def check_opset(opset: int | None) -> None:
    if opset is not None and not OLDEST_OPSET <= opset <= newest_opset():
        raise ArgumentError(
            f"opset is {opset}, but PyTorch writes opsets {OLDEST_OPSET} to "
            f"{newest_opset()}. Choose one of those."
        )


@dataclass
class Tracer:
    call: nn.Module  # it takes and returns only tensors, and `call.module` is the user's module
    input_names: Sequence[str]
    output_names: Sequence[str]
    axes: Sequence[Axis]
    opset: int

    def trace(self, example: Batch, sizes: Sizes) -> Traced:
        """Trace `call(*example)` on the path that it takes at `sizes`."""
        shapes: list[dict[int, object]] = [{} for _ in example]
        for axis in self.axes:
            if not axis.required or axis.size(example) != 1:  # it may broadcast
                shapes[axis.input][axis.number] = torch.export.Dim.AUTO
        traceable = _Traceable(self, sizes)
        try:
            with preserving(self.call), quiet(), substituting() as substitute:
                substitute(*cached_translations())
                program: Any = torch.onnx.export(
                    traceable,
                    tuple(example),
                    dynamic_shapes=(tuple(shapes),),
                    input_names=self.input_names,
                    output_names=self.output_names,
                    opset_version=self.opset,
                    custom_translation_table=translations(self.opset),
                    optimize=False,
                    verbose=False,
                )
        except torch.onnx.OnnxExporterError as error:
            raise _untraceable(type(self.call.module).__name__, error) from error
        model = program.model
        traceable.writes.refuse_state(model, program.exported_program)
        label_symbols(model, self.axes)
        with quiet():
            tidy(model)
            onnx_fusions.fuse(model)  # into the operators of opset 23 and later
        return Traced(model, traceable.recorder.guards(program.exported_program), example, sizes)


class _Traceable(nn.Module):
    """The call, with what torch traces badly, or not at all, computed another way."""

    def __init__(self, tracer: Tracer, sizes: Sizes) -> None:
        super().__init__()
        self.module = tracer.call.module
        self.writes = Writes()
        self.recorder = Recorder(tracer.axes, sizes)
        self._tracer = tracer

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        if torch.compiler.is_dynamo_compiling():
            raise ExportError("torch's second attempt, with Dynamo, would hide the guards")
        tracer = self._tracer
        with (
            self.recorder.recording(tensors),
            self.writes.watching(tracer.call),
            standing_in(tracer.call, tracer.opset),
        ):
            outputs: tuple[Tensor, ...] = tracer.call.forward(*tensors)
        if len(outputs) != len(tracer.output_names):
            raise ExportError(
                f"the module returns {len(outputs)} tensors in one call and "
                f"{len(tracer.output_names)} in another. Return the same outputs in every call."
            )
        return outputs


@contextmanager
def quiet() -> Iterator[None]:
    """Hide torch's remarks on its own internals; comparing with the module is the real check."""
    failed_graphs = redirect_stderr(io.StringIO())
    with ExitStack() as undo, warnings.catch_warnings(action="ignore"), failed_graphs:
        for logger in map(logging.getLogger, ["torch.onnx", "torch.fx.experimental", "onnxscript"]):
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield


def _untraceable(name: str, error: BaseException) -> ExportError:
    root = cause = error.__cause__ or error
    while root.__cause__ is not None:
        root = root.__cause__
    if isinstance(root, ExportError):
        return ExportError(str(root))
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
