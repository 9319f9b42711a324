"""Adapters for other frameworks. Each loads on first use, and needs its own extra."""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    if name not in ("lightning", "transformers"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
