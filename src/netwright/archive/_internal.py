"""The private names that other packages may use."""

from netwright._io.kinds import INDEX
from netwright.archive._arrays import Options
from netwright.archive._chain import Chain
from netwright.archive._changes import Changes, Staging
from netwright.archive._container import DamageError
from netwright.archive._convert import write_standalone
from netwright.archive._delta import Draft, make_standalone
from netwright.archive._diff import Difference, differences
from netwright.archive._encode import Snapshot
from netwright.archive._from_pickle import read_pickle
from netwright.archive._inspect import Inspector, Row
from netwright.archive._layout import Block
from netwright.archive._link import SHARD, Link
from netwright.archive._open import Archive, is_run
from netwright.archive._registry import stored_by_fields
from netwright.archive._run import (
    NON_FINITE,
    SHARED_BASE,
    base_of,
    checkpoints_in,
    header_of,
    naming_dependents,
    newest_whole,
    retried,
    search,
    with_dependents,
)
from netwright.archive._sharded import Piece, Sharded, Shards, shard_name
from netwright.archive._shared_base import SharedBase

__all__ = [
    "INDEX",
    "NON_FINITE",
    "SHARD",
    "SHARED_BASE",
    "Archive",
    "Block",
    "Chain",
    "Changes",
    "DamageError",
    "Difference",
    "Draft",
    "Inspector",
    "Link",
    "Options",
    "Piece",
    "Row",
    "Sharded",
    "Shards",
    "SharedBase",
    "Snapshot",
    "Staging",
    "base_of",
    "checkpoints_in",
    "differences",
    "header_of",
    "is_run",
    "make_standalone",
    "naming_dependents",
    "newest_whole",
    "read_pickle",
    "retried",
    "search",
    "shard_name",
    "stored_by_fields",
    "with_dependents",
    "write_standalone",
]
