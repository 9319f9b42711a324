"""The private names that other packages may use."""

from netwright.parallel._group import Group
from netwright.parallel._shares import rank, share, world_size
from netwright.parallel._step import Step

__all__ = ["Group", "Step", "rank", "share", "world_size"]
