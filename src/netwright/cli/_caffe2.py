"""`convert` for Caffe2 nets."""

from collections.abc import Sequence
from pathlib import Path

from netwright._onnx import feeds
from netwright._wording import plain
from netwright.caffe2 import _internal as caffe2_internal
from netwright.cli._paths import load_net
from netwright.cli._samples import read_batch, read_shapes
from netwright.cli._terminal import show
from netwright.errors import ArgumentError


def convert(
    source: Path, output: Path, *, samples: Path | None, shapes: Sequence[str], opset: int | None
) -> None:
    if output.suffix.lower() != ".onnx":
        raise ArgumentError(
            f"a Caffe2 net converts to ONNX, so name the output .onnx, not {output}."
        )
    model = load_net(source, output).ir
    batches = [] if samples is None else [read_batch(samples)]
    net = caffe2_internal.convert(
        model, caffe2_internal.declared(model, batches, read_shapes(shapes)), opset
    )
    for batch in batches:
        net.run(feeds.checked(net.ir, batch, str(samples)))
    net.save(output)
    takes = ", ".join(f"{v.name!r} {feeds.type_text(v)}" for v in net.ir.graph.inputs)
    show(plain(f"wrote {output}, which computes {net.outputs} from {takes or 'no input'}"))
