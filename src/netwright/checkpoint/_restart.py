"""Find the checkpoint that a run continues from, and restore it on every rank.

Only damage to a file makes a run fall back on an older one. Any other error is raised, and leaves
the directory as it was. The directory that a run forks from is only ever read.
"""

import logging
import warnings
from collections.abc import Collection
from functools import partial

from netwright._state._run_state import RunState, Saved
from netwright.archive._internal import is_run, retried, search
from netwright.checkpoint import _contents
from netwright.checkpoint._contents import Run
from netwright.errors import CheckpointError, MissingFileError
from netwright.parallel._internal import Group
from netwright.store._directory import Directory

_log = logging.getLogger("netwright")


def resume(directory: Directory, state: RunState, group: Group) -> Run | None:
    """Restore the newest whole checkpoint, if there is any, and set newer ones aside."""
    if (found := _newest_whole(directory.place, state, group, ())) is None:
        return None
    saved, run, damaged = found
    group.own(partial(state.restore, saved, group))
    group.first(lambda: list(map(directory.set_aside, damaged)))
    if not group.rank:
        _log.info("restored %s (step %d)", saved.source, run["steps"])
    return run


def fork(source: str, reset: Collection[str], state: RunState, group: Group) -> Run:
    """Restore a checkpoint of another run, or the newest whole one in its directory."""
    if not group.first(partial(is_run, source)):
        try:
            saved, run = group.own(partial(_read, source, state, group, reset))
        except MissingFileError as error:
            raise MissingFileError(f"start_from: {error}") from None
    elif (found := _newest_whole(source, state, group, reset)) is not None:
        saved, run, _ = found
    else:
        raise CheckpointError(
            f"start_from is {source}, which has no checkpoint of a step in it. Give the directory "
            "of a run, or the path of one checkpoint."
        )
    group.own(partial(state.restore, saved, group, reset=reset, forked=True))
    if not group.rank:
        _log.info("restored %s (step %d), to fork a run from it", saved.source, run["steps"])
    origin: _contents.Origin = {"path": saved.source, "step": run["steps"], "reset": sorted(reset)}
    return {"steps": run["steps"], "finished": False, "origin": origin}


def _read(path: str, state: RunState, group: Group, reset: Collection[str]) -> tuple[Saved, Run]:
    return retried(partial(_contents.read, path, state, group, reset))


def _newest_whole(
    folder: str, state: RunState, group: Group, reset: Collection[str]
) -> tuple[Saved, Run, list[str]] | None:
    """Read the newest checkpoint that all ranks find whole. Also name the damaged, newer ones."""
    found, damaged, causes = search(
        folder, lambda path: group.own(partial(_read, path, state, group, reset)), group.first
    )
    if found is not None:
        name, (saved, run) = found
        if damaged:
            warnings.warn(f"{' '.join(causes)} Resuming from {name} instead.", stacklevel=5)
        return saved, run, damaged
    if damaged:
        raise CheckpointError(
            f"Every checkpoint in {folder} is damaged. Restore one from a copy, or move them "
            "away to start afresh.\n" + "\n".join(causes)
        )
    return None
