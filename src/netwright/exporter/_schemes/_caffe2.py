"""Bytes with a scale for each channel: the one format that Caffe2's own operators dequantise."""

from collections.abc import Collection, Sequence

from netwright.errors import ArgumentError
from netwright.exporter._schemes._folded import Folded
from netwright.exporter._schemes._scheme import Format
from netwright.exporter._schemes._weights import Weight


def caffe2_scheme(names: Collection[str]) -> type[Folded]:
    """Return the scheme for a net of which Caffe2 can dequantise the weights with these names."""

    class ChannelBytes(Folded):
        def formats(self, weight: Weight) -> Sequence[Format]:
            return [self.format(weight, 8)] if weight.name in names else []

        def fixed(self, weight: Weight, bits: int) -> Format | None:
            return next(iter(self.formats(weight)), None) if bits == 8 else None

    return ChannelBytes


def check_caffe2_options(bits: int | None, optimize: str) -> None:
    if bits not in (None, 8):
        raise ArgumentError(
            f"bits is {bits}, but Caffe2 dequantises only 8-bit weights. Pass 8, or export to a "
            "path ending in .onnx."
        )
    if optimize != "size":
        raise ArgumentError(
            f"optimize={optimize!r} is for ONNX Runtime. Export to a path ending in .onnx."
        )
