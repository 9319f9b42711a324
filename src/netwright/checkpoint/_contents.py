"""A run's state as a checkpoint: one archive, or an index and a shard for each rank."""

import sys
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, TypedDict, cast

from netwright._io.storage import is_folder
from netwright.archive import load
from netwright.archive._internal import INDEX, Snapshot, shard_name
from netwright.checkpoint._entries import RESERVED
from netwright.checkpoint._group import Group
from netwright.checkpoint._run_state import GRADIENTS, RunState, Saved, States
from netwright.errors import ArchiveError, CheckpointError


class Run(TypedDict):
    """The Checkpointer's own counters, which it adds to what is under "netwright"."""

    steps: int
    finished: bool


@dataclass
class Contents:
    """What this rank writes: rank 0 the archive, and every rank its shard if there are DTensors."""

    archive: Snapshot | None
    shard: Snapshot | None


def take(state: RunState, run: Run, token: str, group: Group, *, in_step: bool) -> Contents:
    """Gather the state from all ranks. The snapshots still refer to the tensors' memory."""
    tensors: dict[str, Any] = {}

    def capture() -> States:
        states = state.capture(in_step=in_step)
        if "torch.distributed.tensor" not in sys.modules:  # it is slow to import
            return states
        from netwright.checkpoint._shards import set_apart

        return {name: set_apart(value, name, tensors) for name, value in states.items()}

    whole = state.gather(group.own(capture), group)
    cast("States", whole[RESERVED]).update(run)
    shard = None
    if tensors:
        from netwright.checkpoint._shards import deal

        shard = Snapshot(deal(tensors, shard_name(group.rank, token), group))
    return Contents(group.own(lambda: None if group.rank else Snapshot(whole)), shard)


def read(
    path: str, state: RunState, group: Group, reset: Collection[str] = ()
) -> tuple[Saved, Run]:
    """Read and verify this rank's part of a checkpoint, but for `reset`. The run is untouched."""
    is_sharded = is_folder(path)
    file = f"{path}/{INDEX}" if is_sharded else path

    def get(key: str) -> object:
        if key == RESERVED:
            return _about(file)
        return load(
            file, key=key, device="cpu" if state.is_replicated(key) or key == GRADIENTS else None
        )

    saved = Saved.read(path, get, group.rank, skip=reset)
    if set(saved.names) - set(reset) != state.entries.keys() - set(reset):
        raise CheckpointError(
            f"{path} holds {sorted(saved.names)}, but state has {sorted(state.entries)}. Give the "
            "same names for the same kinds of object, or choose another directory to start afresh."
        )
    if is_sharded:
        from netwright.checkpoint._shards import fill

        for name, value in saved.states.items():
            saved.states[name] = fill(value, state.template(saved, name), path)
    return saved, cast("Run", saved.about)


def _about(file: str) -> object:
    try:
        return load(file, key=RESERVED)
    except ArchiveError as error:
        if type(error) is not ArchiveError:
            raise
        raise CheckpointError(f"{file} is no checkpoint that can be resumed: {error}") from error
