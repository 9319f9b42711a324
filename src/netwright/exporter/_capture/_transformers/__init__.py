"""Export of Transformers' models, as folders that ONNX Runtime and transformers.js run."""

from netwright.exporter._capture._transformers._api import export

__all__ = ["export"]
