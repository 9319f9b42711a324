"""The private names that other packages may use."""

from netwright.data._choosing import shards_itself
from netwright.data._cursor import Progress
from netwright.data._length_groups import LengthGroupedSampler
from netwright.data._samplers import Sampler

__all__ = ["LengthGroupedSampler", "Progress", "Sampler", "shards_itself"]
