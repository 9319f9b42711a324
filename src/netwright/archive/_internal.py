"""The private names that other packages may use."""

from netwright.archive._container import DamageError
from netwright.archive._encode import Snapshot
from netwright.archive._sharded import INDEX, Piece, Sharded, Shards, shard_name
from netwright.archive._survey import Survey, differences

__all__ = [
    "INDEX",
    "DamageError",
    "Piece",
    "Sharded",
    "Shards",
    "Snapshot",
    "Survey",
    "differences",
    "shard_name",
]
