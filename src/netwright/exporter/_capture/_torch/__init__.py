"""Capture of a torch module as a float graph. Torch is imported only when one is captured."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from netwright._extras import needs_extra
from netwright.exporter._capture._torch._captured import Captured

if TYPE_CHECKING:
    from torch import nn

__all__ = ["capture_module"]


def capture_module(
    module: "nn.Module",
    samples: Sequence[object],
    *,
    dynamic_shapes: object = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    opset: int | None = None,
    outputs: Sequence[str] | None = None,
    matters: Callable[[Mapping[str, int]], bool] | None = None,
) -> Captured:
    """Return the module in eval mode as a net that was compared with it, or refuse.

    The net has every output. `outputs` are those that the caller will keep, if not all.
    `matters` tells the sizes, by label, for which the file should have a path.
    """
    with needs_extra("exporting a PyTorch module"):
        from netwright.exporter._capture._torch._module import capture

    return capture(
        module, samples, dynamic_shapes, input_names, output_names, opset, outputs, matters
    )
