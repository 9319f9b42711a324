"""The private names that other packages may use."""

from netwright.exporter._plot import check_target

__all__ = ["check_target"]
