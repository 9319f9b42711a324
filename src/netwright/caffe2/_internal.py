"""The private names that other packages may use."""

from netwright.caffe2._convert import convert
from netwright.caffe2._inputs import Declared, declared
from netwright.caffe2._shrink import ByteWeight, quantisable, shrunk

__all__ = ["ByteWeight", "Declared", "convert", "declared", "quantisable", "shrunk"]
