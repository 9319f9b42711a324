"""Samplers, shards and a loader that resume in the middle of an epoch, bit for bit.

The samplers need only NumPy. `DataLoader`, `Shards` and `Packed` need torch, and load on first use.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from netwright._extras import needs_extra as _needs_extra
from netwright.data._samplers._mixture import MixtureSampler
from netwright.data._samplers._sampler import RandomSampler, SequentialSampler, StreamSampler
from netwright.data._samplers._token_batches import TokenBatchSampler
from netwright.data._samplers._weighted import WeightedSampler

__all__ = [
    "DataLoader",
    "MixtureSampler",
    "Packed",
    "RandomSampler",
    "SequentialSampler",
    "Shards",
    "StreamSampler",
    "TokenBatchSampler",
    "WeightedSampler",
]

if TYPE_CHECKING:
    from netwright.data._loader._loader import DataLoader
    from netwright.data._streams._packed import Packed
    from netwright.data._streams._shards import Shards
else:
    _LAZY = {
        "DataLoader": "_loader._loader",
        "Packed": "_streams._packed",
        "Shards": "_streams._shards",
    }

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'netwright.data' has no attribute {name!r}")
        with _needs_extra(f"netwright.{'data.' * (name != 'DataLoader')}{name}"):
            return getattr(_import_module(f"netwright.data.{_LAZY[name]}"), name)

    def __dir__() -> list[str]:
        return list(__all__)
