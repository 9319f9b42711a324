"""The private names that other packages may use."""

from netwright.exporter._capture._transformers import export
from netwright.exporter._write._plot import check_target

__all__ = ["check_target", "export"]
