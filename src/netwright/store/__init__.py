"""Many files: a run's directory, chains of increments and folders of shards. It needs no torch."""

from netwright.store._api import checkpoints, load

__all__ = ["checkpoints", "load"]
