"""Capture of a torch module as a float graph. Torch is imported only when one is captured."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import onnx_ir as ir

from netwright._extras import needs_extra
from netwright.exporter._capture._torch._captured import Captured

if TYPE_CHECKING:
    from torch import Tensor, nn

__all__ = ["capture_module", "trace"]


def capture_module(
    module: "nn.Module",
    samples: Sequence[object],
    *,
    dynamic_shapes: object = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    opset: int | None = None,
    outputs: Sequence[str] | None = None,
) -> Captured:
    """Return the module in eval mode as a net that was compared with it, or refuse.

    The net has every output. `outputs` are those that the caller will keep, if not all.
    """
    with needs_extra("exporting a PyTorch module"):
        from netwright.exporter._capture._torch._module import capture

    return capture(module, samples, dynamic_shapes, input_names, output_names, opset, outputs)


def trace(
    call: "nn.Module",
    example: Mapping[str, "Tensor"],
    axes: Mapping[str, Mapping[int, str]],
    output_names: Sequence[str],
    opset: int,
) -> ir.Model:
    """Return the graph of `call(*example.values())`, for a caller that checks it itself.

    `call.module` is the user's module, and `axes` names each input's dynamic axes.
    """
    from netwright.exporter._capture._torch._axes import dynamic_axes
    from netwright.exporter._capture._torch._trace import trace

    listed = dynamic_axes(list(example), [list(example.values())], axes)
    return trace(call, example, listed, output_names, opset).model
