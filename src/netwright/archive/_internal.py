"""The private names that other packages may use."""

from netwright.archive._diff import differences
from netwright.archive._encode import Snapshot
from netwright.archive._extract import extract
from netwright.archive._file._arrays import Options
from netwright.archive._file._container import Container, Entry
from netwright.archive._file._layout import Block, Layout
from netwright.archive._inspect import Inspector
from netwright.archive._pickles import read_pickle
from netwright.archive._types._pieces import Piece, Sharded

__all__ = [
    "Block",
    "Container",
    "Entry",
    "Inspector",
    "Layout",
    "Options",
    "Piece",
    "Sharded",
    "Snapshot",
    "differences",
    "extract",
    "read_pickle",
]
