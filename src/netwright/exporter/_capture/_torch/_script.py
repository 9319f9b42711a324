"""Trace a module that is TorchScript, or has such layers, which `torch.export` cannot enter.

Each is interpreted, so that it is traced like Python code. A script that branches on values or
loops over an axis goes through torch's older exporter instead, which keeps its control flow.
"""

import inspect
import io
import warnings
from collections.abc import Iterator
from typing import Any, cast

import onnx
import onnx_ir as ir
import torch
from torch import nn
from torch.jit import ScriptModule

from netwright._onnx.proto import serde
from netwright.errors import ExportError
from netwright.exporter._capture._torch._evaluation import substituting
from netwright.exporter._capture._torch._interpreter import Interpreted
from netwright.exporter._capture._torch._sizes._axes import Batch, Sizes
from netwright.exporter._capture._torch._sizes._guards import Guards
from netwright.exporter._capture._torch._tidy import tidy
from netwright.exporter._capture._torch._trace import Traced, Tracer, quiet

# The older exporter gets these wrong for some values, and takes no translations of ours.
_MISTRANSLATED = (
    "__rshift__ atan2 binary_cross_entropy_with_logits bitwise_right_shift cosine_similarity "
    "diagonal floor_divide index_add index_put log1p log_sigmoid remainder scatter_reduce"
)


def signature(module: nn.Module) -> inspect.Signature:
    """Return the signature of `forward`, which TorchScript keeps in a schema."""
    if not isinstance(module, ScriptModule):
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


class ScriptTracer(Tracer):
    """Traces any module, also one with TorchScript in it."""

    def trace(self, example: Batch, sizes: Sizes) -> Traced:
        scripts = [
            (parent, name, layer)
            for parent in self.call.modules()
            for name, layer in parent.named_children()
            if isinstance(layer, ScriptModule) and not isinstance(parent, ScriptModule)
        ]
        if not scripts:
            return super().trace(example, sizes)
        try:
            with substituting() as substitute:
                for parent, name, layer in scripts:
                    substitute(parent, name, Interpreted(layer))
                traced = super().trace(example, sizes)
            traced.guards.require_dynamic(self.axes, sizes)
        except ExportError:
            if (script := _scripted(self.call, example)) is None:
                raise
            return Traced(_converted(self, script, example), Guards([], []), example, sizes)
        return traced


def _scripted(call: nn.Module, example: Batch) -> Any:
    """Return the call as TorchScript, unless its Python code reads a tensor's size or value."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        script = torch.jit.trace(call, tuple(example), check_trace=False)
    doubts = [str(item.message) for item in caught if item.category is torch.jit.TracerWarning]
    return script if all("registered as constants" in doubt for doubt in doubts) else None


def _mistranslated(graph: Any) -> Iterator[str]:
    for name in _MISTRANSLATED.split():
        for node in (*graph.findAllNodes(f"aten::{name}"), *graph.findAllNodes(f"aten::{name}_")):
            only_assigns = name == "index_put" and node.inputsAt(3).toIValue() is False
            if node.output().type().kind() == "TensorType" and not only_assigns:
                yield name


def _converted(tracer: Tracer, script: Any, example: Batch) -> ir.Model:
    if found := sorted(set(_mistranslated(script.inlined_graph))):
        raise ExportError(
            f"the module has TorchScript that branches or loops, and beside that PyTorch converts "
            f"{found} wrongly for some values. Export the nn.Module as it was before "
            "torch.jit.script, with torch.cond for a branch."
        )
    labels: dict[str, dict[int, str]] = {}
    for axis in tracer.axes:
        labels.setdefault(axis.name, {})[axis.number] = axis.label
    file = io.BytesIO()
    try:
        with quiet():
            torch.onnx.export(
                script,
                tuple(example),
                file,  # type: ignore[arg-type]
                dynamo=False,
                dynamic_axes=labels,
                input_names=tracer.input_names,
                output_names=tracer.output_names,
                opset_version=tracer.opset,
            )
    except Exception as error:  # its errors share no other base
        reason = str(error).strip().partition("\n")[0]
        raise ExportError(
            f"PyTorch cannot convert this TorchScript to ONNX: {reason}\n"
            "Export the nn.Module as it was before torch.jit.script or torch.jit.trace."
        ) from error
    model = serde.from_proto(onnx.ModelProto.FromString(file.getvalue()))
    kept = {value.name for value in model.graph.inputs}
    if unread := [name for name in tracer.input_names if name not in kept]:
        raise ExportError(f"the TorchScript module never reads {unread}. Pass None for each.")
    with quiet():
        tidy(model)
    return model
