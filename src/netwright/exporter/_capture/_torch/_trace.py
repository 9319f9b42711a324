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

from netwright._private import torch as private
from netwright.errors import ArgumentError, ExportError
from netwright.exporter._capture._torch._operators import translations
from netwright.exporter._capture._torch._sizes._axes import Axis, Sizes, label_symbols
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


def check_opset(opset: int | None) -> None:
    if opset is not None and not OLDEST_OPSET <= opset <= private.newest_opset():
        raise ArgumentError(
            f"opset is {opset}, but PyTorch writes opsets {OLDEST_OPSET} to "
            f"{private.newest_opset()}. Choose one of those."
        )


def trace(
    call: nn.Module,
    example: Mapping[str, Tensor],
    sizes: Sizes,
    *,
    axes: Sequence[Axis],
    output_names: Sequence[str],
    opset: int,
) -> Traced:
    """Trace `call(*example.values())` on the path that it takes at `sizes`.

    `call.module` is the user's module.
    """
    shapes: list[dict[int, object]] = [{} for _ in example]
    for axis in axes:
        if not axis.required or example[axis.name].shape[axis.number] != 1:  # it may broadcast
            shapes[axis.input][axis.number] = torch.export.Dim.AUTO
    recorder = Recorder(axes, sizes)
    traceable = _Traceable(call, recorder, opset, len(output_names))
    try:
        with preserving(call), quiet(), redirect_stderr(io.StringIO()):  # it prints failed graphs
            program = torch.onnx.export(
                traceable,
                tuple(example.values()),
                dynamic_shapes=(tuple(shapes),),
                input_names=list(example),
                output_names=output_names,
                opset_version=opset,
                custom_translation_table=translations(opset),
                optimize=False,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise _untraceable(type(call.module).__name__, error) from error
    assert program is not None
    assert program.exported_program is not None
    model = program.model
    traceable.writes.refuse_state(model, program.exported_program)
    label_symbols(model, axes)
    with quiet():
        tidy(model)
        onnx_fusions.fuse(model)  # into the operators of opset 23 and later
    return Traced(model, recorder.guards(program.exported_program))


class _Traceable(nn.Module):
    """The call, with what torch traces badly, or not at all, computed another way."""

    def __init__(self, call: nn.Module, recorder: Recorder, opset: int, outputs: int) -> None:
        super().__init__()
        self.module = call.get_submodule("module")
        self.writes = Writes()
        self._forward = call.forward
        self._recorder = recorder
        self._opset = opset
        self._outputs = outputs

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        if torch.compiler.is_dynamo_compiling():
            raise ExportError("torch's second attempt, with Dynamo, would hide the guards")
        with (
            self._recorder.recording(tensors),
            self.writes.watching(self.module),
            standing_in(self.module, self._opset),
        ):
            outputs: tuple[Tensor, ...] = self._forward(*tensors)
        if len(outputs) != self._outputs:
            raise ExportError(
                f"the module returns {len(outputs)} tensors in one call and {self._outputs} in "
                "another. Return the same outputs in every call."
            )
        return outputs


@contextmanager
def quiet() -> Iterator[None]:
    """Hide torch's remarks on its own internals; comparing with the module is the real check."""
    with ExitStack() as undo, warnings.catch_warnings(action="ignore"):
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
