"""The private names that other packages may use."""

from netwright.exporter._capture._torch import capture_module, trace
from netwright.exporter._export import check_options, export_graph
from netwright.exporter._search._evaluator import Progress
from netwright.exporter._search._metrics import Custom, Metric, NextTokenKL, Outputs, kl
from netwright.exporter._write._plot import check_target

__all__ = [
    "Custom",
    "Metric",
    "NextTokenKL",
    "Outputs",
    "Progress",
    "capture_module",
    "check_options",
    "check_target",
    "export_graph",
    "kl",
    "trace",
]
