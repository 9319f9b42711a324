"""Trace a module that is TorchScript, or has such layers, which `torch.export` cannot enter.

Each is interpreted, so that it is traced like Python code. A script that branches on values or
loops over an axis goes through torch's older exporter instead, which keeps its control flow.
"""

import inspect
import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import onnx
import torch
from torch import Tensor, nn

from netwright._onnx.proto import serde
from netwright.errors import ExportError
from netwright.exporter._capture._torch import _trace
from netwright.exporter._capture._torch._evaluation import substituting
from netwright.exporter._capture._torch._interpreter import Interpreted
from netwright.exporter._capture._torch._sizes._axes import Axis, Sizes
from netwright.exporter._capture._torch._sizes._guards import Guards
from netwright.exporter._capture._torch._tidy import tidy
from netwright.exporter._capture._torch._trace import Traced, quiet

# The older exporter gets these wrong for some values, and takes no translations of ours.
_MISTRANSLATED = (
    "__rshift__ atan2 binary_cross_entropy_with_logits bitwise_right_shift cosine_similarity "
    "diagonal floor_divide index_add index_put log1p log_sigmoid remainder scatter_reduce"
)


def signature(module: nn.Module) -> inspect.Signature:
    """Return the signature of `forward`, which TorchScript keeps in a schema."""
    if not isinstance(module, torch.jit.ScriptModule):
        return inspect.signature(module.forward)
    if not hasattr(module, "forward"):
        raise ExportError("the TorchScript module has no forward. Export a module that calls it.")
    return inspect.Signature(
        [
            inspect.Parameter(
                argument.name.replace(".", "_"),
                inspect.Parameter.POSITIONAL_OR_KEYWORD,
                default=argument.default_value
                if argument.has_default_value()
                else inspect.Parameter.empty,
            )
            for argument in cast(Any, module.forward).schema.arguments[1:]
        ]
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
    """Do as `_trace.trace`, for any module."""
    scripts = [
        (parent, name, layer)
        for parent in call.modules()
        for name, layer in parent.named_children()
        if isinstance(layer, torch.jit.ScriptModule)
        and not isinstance(parent, torch.jit.ScriptModule)
    ]
    try:
        with substituting() as substitute:
            for parent, name, layer in scripts:
                substitute(parent, name, Interpreted(layer))
            traced = _trace.trace(
                call, example, sizes, axes=axes, output_names=output_names, opset=opset
            )
        if scripts:
            traced.guards.require_dynamic(axes, sizes)
    except ExportError:
        if not scripts or (script := _scripted(call, example)) is None:
            raise
        return _converted(script, example, axes, output_names, opset)
    return traced


def _scripted(call: nn.Module, example: Mapping[str, Tensor]) -> torch.jit.ScriptModule | None:
    """Return the call as TorchScript, unless its Python code reads a tensor's size or value."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        script: torch.jit.ScriptModule = torch.jit.trace(
            call, tuple(example.values()), check_trace=False
        )
    doubts = [
        str(warning.message) for warning in caught if warning.category is torch.jit.TracerWarning
    ]
    return script if all("registered as constants" in doubt for doubt in doubts) else None


def _mistranslated(graph: Any) -> Iterator[str]:
    for name in _MISTRANSLATED.split():
        for node in (*graph.findAllNodes(f"aten::{name}"), *graph.findAllNodes(f"aten::{name}_")):
            only_assigns = name == "index_put" and node.inputsAt(3).toIValue() is False
            if node.output().type().kind() == "TensorType" and not only_assigns:
                yield name


def _converted(
    script: torch.jit.ScriptModule,
    example: Mapping[str, Tensor],
    axes: Sequence[Axis],
    output_names: Sequence[str],
    opset: int,
) -> Traced:
    if found := sorted(set(_mistranslated(script.inlined_graph))):
        raise ExportError(
            f"the module has TorchScript that branches or loops, and beside that PyTorch converts "
            f"{found} wrongly for some values. Export the nn.Module as it was before "
            "torch.jit.script, with torch.cond for a branch."
        )
    names = list(example)
    labels: dict[str, dict[int, str]] = {}
    for axis in axes:
        labels.setdefault(axis.name, {})[axis.number] = axis.label
    file = io.BytesIO()
    try:
        with quiet():
            torch.onnx.export(
                script,
                tuple(example.values()),
                file,  # type: ignore[arg-type]
                dynamo=False,
                dynamic_axes=labels,
                input_names=names,
                output_names=output_names,
                opset_version=opset,
            )
    except Exception as error:  # its errors share no other base
        reason = str(error).strip().partition("\n")[0]
        raise ExportError(
            f"PyTorch cannot convert this TorchScript to ONNX: {reason}\n"
            "Export the nn.Module as it was before torch.jit.script or torch.jit.trace."
        ) from error
    model = serde.from_proto(onnx.ModelProto.FromString(file.getvalue()))
    kept = {value.name: value for value in model.graph.inputs}
    if unread := [name for name in names if name not in kept]:
        raise ExportError(f"the TorchScript module never reads {unread}. Pass None for each.")
    with quiet():
        tidy(model)
    return Traced(model, Guards([], []))
