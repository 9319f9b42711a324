"""Any object graph to and from one safetensors file, with no pickle."""

from netwright.archive._api import load, save
from netwright.archive._classes import register_class, register_leaf

__all__ = ["load", "register_class", "register_leaf", "save"]
