"""The private names that other packages may use."""

from netwright.checkpoint._generators import capture, reseed, restore
from netwright.checkpoint._group import Group

__all__ = ["Group", "capture", "reseed", "restore"]
