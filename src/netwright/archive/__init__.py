"""Any object graph to and from one safetensors file, with no pickle."""

from netwright.archive._api import save
from netwright.archive._types._classes import register_class, register_leaf

__all__ = ["register_class", "register_leaf", "save"]
