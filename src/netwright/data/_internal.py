"""The private names that other packages may use."""

from netwright.data._cursor import Progress
from netwright.data._samplers import Sampler

__all__ = ["Progress", "Sampler"]
