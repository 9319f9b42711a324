"""The private names that other packages may use."""

from netwright.store._archive import Archive
from netwright.store._average import average
from netwright.store._checkpoint import Checkpoint
from netwright.store._contents import Contents
from netwright.store._directory import Directory, reading
from netwright.store._retention import Retention
from netwright.store._search import retried
from netwright.store._survey import Survey
from netwright.store._writer import Writer

__all__ = [
    "Archive",
    "Checkpoint",
    "Contents",
    "Directory",
    "Retention",
    "Survey",
    "Writer",
    "average",
    "reading",
    "retried",
]
