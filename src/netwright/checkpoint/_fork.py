"""Start a run from another's checkpoint, which is only ever read."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, cast

from torch import Tensor, nn
from torch.optim import Optimizer

from netwright._io.files import StrPath
from netwright._io.kinds import step_of
from netwright._io.storage import split
from netwright._io.urls import redacted
from netwright._state._internal import Saved, state_dict
from netwright._wording import suggestion
from netwright.archive._internal import Options
from netwright.checkpoint import _arguments
from netwright.checkpoint._lifecycle import Lifecycle
from netwright.errors import ArgumentError, CheckpointError, MissingFileError
from netwright.store._internal import Archive, Directory

_ON_CPU = Options("cpu")


class Fork:
    """A Checkpointer's `start_from`, and what it takes from there."""

    about: Mapping[str, Any] = {}  # of the run that is continued

    def __init__(
        self, life: Lifecycle, source: StrPath, reset: Iterable[str], take: Iterable[str] | None
    ) -> None:
        self._life = life
        self._source = Directory(_arguments.place("start_from", source)).place
        self._reset = _arguments.names("reset", reset)
        self._take = None if take is None else _arguments.names("take", take)
        if self._take is not None and self._reset:
            raise ArgumentError("reset and take are both given. Keep take, which resets the rest.")
        folder, name = split(self._source)
        self._is_own = life.directory.is_at(folder)
        if (self._is_own and step_of(name) is not None) or life.directory.is_at(self._source):
            raise ArgumentError(
                f"start_from is {self._source}, which the run in {life.directory.place} would "
                "resume past and prune. To go back to it, choose a new directory for the run."
            )

    def restore(self) -> tuple[int, dict[str, object]]:
        """Return the step to go on from, and the origin that each checkpoint is to record."""
        life = self._life
        if self._take is None:
            reset = self._reset
            saved = self._find(partial(life.read, skip=reset))
            self.about = saved.about
            steps = source_step = cast("dict[str, int]", saved.about)["steps"]
            life.restore(saved, steps, reset=reset, forked=True)
        else:
            if unknown := sorted(self._take - life.state.entries.keys()):
                hint = suggestion(unknown[0], life.state.entries)
                raise ArgumentError(f"take names {unknown[0]!r}, which is not in state. {hint}")
            reset = frozenset(life.state.entries) - self._take
            saved = self._find(self._read_taken)
            life.group.own(partial(life.state.load_entries, saved, self._take))
            life.say(f"took {sorted(self._take)} from {saved.source}")
            folder, name = split(saved.source)
            steps = 0
            source_step = Directory(folder, "trainer").checkpoint(name).step or 0
        return steps, {"path": redacted(saved.source), "step": source_step, "reset": sorted(reset)}

    def _find(self, read: Callable[[str], Saved]) -> Saved:
        life = self._life
        try:
            run = life.group.own(partial(Directory.at, self._source))
            saved = life.find(read, None if run else self._source, within=run)
        except MissingFileError as error:
            raise MissingFileError(f"start_from: {error}") from None
        if saved is None:
            raise CheckpointError(
                f"start_from is {self._source}, which has no checkpoint of a step in it. Give the "
                "directory of a run, or the path of one checkpoint."
            )
        return saved

    def _read_taken(self, path: str) -> Saved:
        states = {}
        with Archive(path) as archive:
            archive.check_files()
            keys = archive.keys()
            for name in self._take or ():
                entry = self._life.state.entries[name].root
                if not isinstance(entry, nn.Module):
                    states[name] = self._of_this_rank(archive, name, entry)
                    continue
                has_model = "model" in keys or "state_dict" in keys or archive.is_sharded
                key = name if name in keys else "model" if has_model else None
                states[name] = _fitted(self._of_this_rank(archive, key, entry), entry)
        return Saved.of(path, states, None, 1)

    def _of_this_rank(self, archive: Archive, key: str | None, entry: object) -> Any:
        """Read an entry. If each saved rank trained its own, this rank gets that of its number."""
        about = archive.load("netwright") if "netwright.rank.1" in archive.reader.items else {}
        if key is None or not _is_trained_by_rank(about, key, entry):
            return archive.load(key, _ON_CPU)
        group = self._life.group
        before = about["world_size"]
        if before == group.size:
            with Archive(archive.path, joins=False) as apart:
                get = partial(apart.load, options=_ON_CPU)
                saved = Saved.read(apart.path, get, group.rank, skip={*about["names"]} - {key})
            return saved.states[key]
        if archive.has_stages(key):
            return archive.load(key, _ON_CPU)
        raise CheckpointError(
            f"{archive.path}: {key!r} differed among the {before} saved ranks, and there are now "
            f"{group.size}. Fork on {before}. To give every rank the first one's, start from the "
            f"file that `netwright convert --key {key}` writes."
        )

    def warn_if_own(self) -> None:
        """Tell a user who meant to go back to a named checkpoint that the run goes on instead."""
        if self._is_own:
            message = (
                f"start_from is not used, since {self._life.directory.place} has checkpoints of "
                f"its own. To go back to {self._source}, choose a new directory for the run."
            )
            warnings.warn(redacted(message), stacklevel=4)


def _is_trained_by_rank(about: Mapping[str, Any], key: str, entry: object) -> bool:
    """Say whether the saved ranks differed in weights or optimizer state. Buffers do not count."""
    places = about.get("placement", {}).items()
    differing = [path for path, how in places if path[0] == key and how == "per rank"]
    if not isinstance(entry, nn.Module):
        return isinstance(entry, Optimizer | Tensor) and bool(differing)
    # Only the end of a name holds, since the module may have been part of a larger one.
    weights = {name.rpartition(".")[2] for name, _ in entry.named_parameters()}
    return any(str(path[-1]).rpartition(".")[2] in weights for path in differing)


def _fitted(weights: Mapping[str, object], module: nn.Module) -> Mapping[str, object]:
    """Find a module's weights within a larger one's, and give tied ones all their names."""
    own: Any = state_dict(module)
    first = next(iter(own), "")
    prefixes = [key.removesuffix(first) for key in map(str, weights) if key.endswith(f".{first}")]
    if first not in weights and len(prefixes) == 1:
        inside = (key for key in weights if key.startswith(prefixes[0]))
        weights = {key.removeprefix(prefixes[0]): weights[key] for key in inside}
    places = {key: (t.data_ptr(), t.shape) for key, t in own.items() if type(t) is Tensor}
    stored = {place: weights[key] for key, place in places.items() if key in weights}
    tied = {key: stored[places[key]] for key in places.keys() - weights if places[key] in stored}
    return {**weights, **tied} if tied else weights
