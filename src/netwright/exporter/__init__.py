"""Write the smallest, or the fastest, ONNX file found within an error budget."""

from netwright.exporter._export import export
from netwright.exporter._write._report import Report, TensorReport

__all__ = ["Report", "TensorReport", "export"]
