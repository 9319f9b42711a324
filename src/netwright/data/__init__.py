"""Samplers, shards and a loader that resume in the middle of an epoch, bit for bit.

The samplers need only NumPy. `DataLoader` and `Shards` need torch, and load on first use.
"""

from typing import TYPE_CHECKING

from netwright._extras import needs_extra as _needs_extra
from netwright.data._samplers._mixture import MixtureSampler
from netwright.data._samplers._sampler import RandomSampler, SequentialSampler, StreamSampler
from netwright.data._samplers._token_batches import TokenBatchSampler
from netwright.data._samplers._weighted import WeightedSampler

__all__ = [
    "DataLoader",
    "MixtureSampler",
    "RandomSampler",
    "SequentialSampler",
    "Shards",
    "StreamSampler",
    "TokenBatchSampler",
    "WeightedSampler",
]

if TYPE_CHECKING:
    from netwright.data._loader._loader import DataLoader
    from netwright.data._streams._shards import Shards
else:

    def __getattr__(name: str) -> object:
        if name == "DataLoader":
            with _needs_extra("netwright.DataLoader"):
                from netwright.data._loader._loader import DataLoader
            return DataLoader
        if name == "Shards":
            with _needs_extra("netwright.data.Shards"):
                from netwright.data._streams._shards import Shards
            return Shards
        raise AttributeError(f"module 'netwright.data' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return list(__all__)
