"""Take a neural net from its first training step to the device, with no silent change.

Names load on first use, so importing netwright imports neither torch nor onnx.
"""

import importlib
import os
from typing import TYPE_CHECKING

from netwright._extras import needs_extra as _needs_extra
from netwright.errors import NetwrightError

# ONNX Runtime reads this once, as it is imported, and otherwise starts uploading telemetry.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__version__ = "0.3.0"

__all__ = [
    "Checkpointer",
    "DataLoader",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "Net",
    "NetwrightError",
    "accumulate",
    "caffe2",
    "checkpoints",
    "clip_grad_norm_",
    "data",
    "embedding",
    "errors",
    "export",
    "integrations",
    "load",
    "register_class",
    "register_leaf",
    "save",
]

_PACKAGE_OF_NAME = {
    "Checkpointer": "checkpoint",
    "DataLoader": "data",
    "Embedding": "embedding",
    "EmbeddingBag": "embedding",
    "EmbeddingBagCollection": "embedding",
    "Net": "graph",
    "accumulate": "parallel",
    "clip_grad_norm_": "parallel",
    "export": "exporter",
    "checkpoints": "store",
    "load": "store",
    "register_class": "archive",
    "register_leaf": "archive",
    "save": "archive",
}

if TYPE_CHECKING:
    from netwright import caffe2, data, embedding, errors, integrations
    from netwright.archive import register_class, register_leaf, save
    from netwright.checkpoint import Checkpointer
    from netwright.data import DataLoader
    from netwright.embedding import Embedding, EmbeddingBag, EmbeddingBagCollection
    from netwright.exporter import export
    from netwright.graph import Net
    from netwright.parallel import accumulate, clip_grad_norm_
    from netwright.store import checkpoints, load
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'netwright' has no attribute {name!r}")
        with _needs_extra(f"netwright.{name}"):
            package = importlib.import_module(f"netwright.{_PACKAGE_OF_NAME.get(name, name)}")
            value = getattr(package, name) if name in _PACKAGE_OF_NAME else package
        globals()[name] = value
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
