"""TorchScript modules, which `torch.export` cannot enter, go through torch's older exporter."""

import inspect
import io
from collections.abc import Mapping, Sequence

import onnx
import torch
from torch import Tensor, nn

from netwright._onnx.proto import serde
from netwright.errors import ExportError
from netwright.exporter._capture._torch import _axes
from netwright.exporter._capture._torch._tidy import tidy
from netwright.exporter._capture._torch._trace import Traced, quiet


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
            for argument in module._c._get_method("forward").schema.arguments[1:]
        ]
    )


def trace(
    call: nn.Module,
    example: Mapping[str, Tensor],
    axes: Sequence[_axes.Axis],
    output_names: Sequence[str],
    opset: int,
) -> Traced:
    names, tensors = list(example), tuple(example.values())
    labels: dict[str, dict[int, str]] = {}
    for axis in axes:
        labels.setdefault(names[axis.input], {})[axis.number] = axis.label
    file = io.BytesIO()
    try:
        with quiet():
            torch.onnx.export(
                torch.jit.trace(call, tensors, check_trace=False),
                tensors,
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
    return Traced(model, dict.fromkeys(axes, _axes.Bounds()))
