"""The private names that other packages may use."""

from netwright.checkpoint._lifecycle import TEN_MINUTES, Lifecycle
from netwright.checkpoint._observer import observer_of
from netwright.checkpoint._omissions import Omissions, is_script, memory_of, script_variables

__all__ = [
    "TEN_MINUTES",
    "Lifecycle",
    "Omissions",
    "is_script",
    "memory_of",
    "observer_of",
    "script_variables",
]
