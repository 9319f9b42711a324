"""The private names that other packages may use."""

from netwright.caffe2._convert import convert
from netwright.caffe2._inputs import Declared, declared
from netwright.caffe2._shrink import ByteWeight, quantisable, shrunk
from netwright.caffe2._storage import files_for

__all__ = ["ByteWeight", "Declared", "convert", "declared", "files_for", "quantisable", "shrunk"]
