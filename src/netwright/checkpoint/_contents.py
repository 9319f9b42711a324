"""What one checkpoint holds: take it from the ranks of a run, and give it back to them.

The archive is a dict. It has rank 0's state dict under each of the user's names, the run's
counters under "netwright", and under "netwright.rank.N" what only that rank has.
"""

import sys
import warnings
from dataclasses import dataclass
from typing import Any

import torch

from netwright._io.storage import is_folder
from netwright.archive import load
from netwright.archive._internal import INDEX, Snapshot, shard_name
from netwright.checkpoint import _entries, _generators
from netwright.checkpoint._entries import RESERVED
from netwright.checkpoint._group import Group
from netwright.errors import ArchiveError, CheckpointError

VERSION = 1


@dataclass
class Contents:
    """What this rank writes: rank 0 the archive, and every rank its shard if there are DTensors."""

    archive: Snapshot | None
    shard: Snapshot | None


def take(entries: dict[str, Any], run: dict[str, Any], token: str, group: Group) -> Contents:
    """Gather the state from all ranks. The snapshots still refer to the tensors' memory."""
    tensors: dict[str, Any] = {}

    def read() -> dict[str, Any]:
        states = {name: _entries.read(entry) for name, entry in entries.items()}
        if "torch.distributed.tensor" not in sys.modules:  # it is slow to import
            return states
        from netwright.checkpoint._shards import set_apart

        return {name: set_apart(state, name, tensors) for name, state in states.items()}

    states = group.own(read)
    own = {"generators": _generators.capture(), "state": {}}
    different: list[str] = []
    if group.size > 1:
        compared = [name for name, entry in entries.items() if not _entries.is_replicated(entry)]
        digests = group.each(lambda: {n: Snapshot({n: states[n]}).digest() for n in compared})
        different = [name for name in compared if len({d[name] for d in digests}) > 1]
        own["state"] = {name: states[name] for name in different if group.rank}
    ranks = {f"{RESERVED}.rank.{rank}": value for rank, value in enumerate(group.gather(own))}
    shard = None
    if tensors:
        from netwright.checkpoint._shards import deal

        shard = Snapshot(deal(tensors, shard_name(group.rank, token), group))
    about = {
        "version": VERSION,
        "world_size": group.size,
        "names": [*entries],
        "per_rank": different,
    }
    whole = states | {RESERVED: about | run} | ranks
    return Contents(group.own(lambda: None if group.rank else Snapshot(whole)), shard)


class Saved:
    """This rank's part of a checkpoint, read and verified. The run is as yet untouched."""

    def __init__(self, path: str, entries: dict[str, Any], group: Group) -> None:
        self._path, self._entries, self._group = path, entries, group
        is_sharded = is_folder(path)
        file = f"{path}/{INDEX}" if is_sharded else path
        self.run = _run_of(file)
        _check_names(path, self.run["names"], [*entries])
        self._is_new_rank = group.rank >= self.run["world_size"]
        self._own = load(file, key=f"{RESERVED}.rank.{0 if self._is_new_rank else group.rank}")
        self._states = dict(self._own["state"])
        for name, entry in entries.items():
            if name not in self._states:
                device = "cpu" if _entries.is_replicated(entry) else None
                self._states[name] = load(file, key=name, device=device)
            if is_sharded:
                from netwright.checkpoint._shards import fill

                self._states[name] = fill(self._states[name], entry, _entries.read(entry), path)

    def restore(self) -> None:
        for name, entry in self._entries.items():
            try:
                _entries.write(entry, self._states.pop(name))
            except Exception as error:
                raise CheckpointError(
                    f"{self._path}: state[{name!r}] cannot be restored: {error}\n"
                    "Build it as the saved run did, or choose another directory to start afresh."
                ) from error
        _generators.restore(self._own["generators"])
        if self._is_new_rank:
            _generators.reseed(self._own["generators"], self._group.rank)
        if not self._group.rank:
            self._warn()

    def _warn(self) -> None:
        size, saved = self._group.size, self.run["world_size"]
        if size != saved and self.run["per_rank"]:
            warnings.warn(
                f"{self._path}: {self.run['per_rank']} differed between the {saved} saved ranks, "
                f"and there are now {size}. Each rank takes its own, and a new one takes rank 0's.",
                stacklevel=5,
            )
        for name, entry in self._entries.items():
            is_ddp = isinstance(entry, torch.nn.parallel.DistributedDataParallel)
            if size == saved > 2 and is_ddp and not entry.find_unused_parameters:
                warnings.warn(
                    f"state[{name!r}]: DDP regroups its gradients after its first step, so on more "
                    "than 2 ranks a resumed run rounds differently. For the same bits, pass it "
                    "find_unused_parameters=True, which keeps the groups.",
                    stacklevel=5,
                )


def _run_of(file: str) -> dict[str, Any]:
    try:
        run: dict[str, Any] = load(file, key=RESERVED)
    except ArchiveError as error:
        if type(error) is not ArchiveError:
            raise
        raise CheckpointError(f"{file} is no checkpoint that can be resumed: {error}") from error
    if run["version"] != VERSION:
        raise CheckpointError(
            f"{file} is a checkpoint of version {run['version']}, and this netwright reads version "
            f"{VERSION}. Upgrade netwright."
        )
    return run


def _check_names(path: str, saved: list[str], given: list[str]) -> None:
    if set(saved) != set(given):
        old, new = (
            [n for n in names if not n.startswith(f"{RESERVED}.")] for names in (saved, given)
        )
        raise CheckpointError(
            f"{path} holds {sorted(old)}, but state has {sorted(new)}. Give the same names for "
            "the same kinds of object, or choose another directory to start afresh."
        )
