"""Capture of a torch module as a float graph. The only part of the exporter that imports torch."""

from netwright.exporter._capture._torch._module import capture

__all__ = ["capture"]
