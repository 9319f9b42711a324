"""The private names that other packages may use."""

from netwright.data._cursor import Progress
from netwright.data._loader._dispatch import shards_itself
from netwright.data._samplers._length_groups import LengthGroupedSampler
from netwright.data._samplers._sampler import Sampler

__all__ = ["LengthGroupedSampler", "Progress", "Sampler", "shards_itself"]
