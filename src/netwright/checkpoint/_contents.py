"""A run's state as a checkpoint: one archive, or an index and a shard for each rank."""

import secrets
import sys
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict, cast

import torch

from netwright._state import _finite
from netwright._state._entries import RESERVED, Holdings, is_reserved
from netwright._state._run_state import GRADIENTS, About, RunState, Saved, States
from netwright._wording import suggestion
from netwright.archive._internal import Options, Piece, Sharded, Snapshot
from netwright.errors import ArgumentError, CheckpointError, NetwrightError
from netwright.parallel._internal import Group
from netwright.store._internal import Archive, Contents

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


class Origin(TypedDict):
    """The checkpoint that a run was forked from, and the entries that it did not take."""

    path: str
    step: int
    reset: list[str]


class Run(TypedDict):
    """What the Checkpointer adds to the dict under "netwright"."""

    steps: int
    finished: bool
    origin: NotRequired[Origin]


def take(
    state: RunState,
    group: Group,
    about: Mapping[str, object],
    *,
    extra: Callable[[], Mapping[str, object]] = dict,
    skip: Collection[str] = (),
    in_step: bool = False,
    everywhere: bool = False,
) -> Contents:
    """Gather the state from all ranks. The snapshots still refer to the tensors' memory."""
    tensors: dict[str, tuple[DTensor, Sharded]] = {}

    def capture() -> States:
        states = state.capture(skip=skip, in_step=in_step)
        if not ("torch.distributed.tensor" in sys.modules and torch.distributed.is_initialized()):
            return states  # there can be no DTensor, and looking for one takes time
        from netwright._state._shards import set_apart

        return {name: set_apart(value, name, tensors) for name, value in states.items()}

    whole = state.gather(group.own(capture), group, everywhere=everywhere)
    cast("States", whole[RESERVED]).update(about)
    whole |= group.own(extra)  # it may draw random numbers, so it comes after the capture
    token = group.first(lambda: secrets.token_hex(4))
    parts = {}
    if tensors:
        from netwright._state._shards import deal

        parts["shard"] = Snapshot(deal(tensors, Piece.file_of(group.rank, token), group))
    is_writer = everywhere or not group.rank
    parts |= group.own(lambda: {"archive": Snapshot(whole)} if is_writer else {})
    return Contents(parts, 0, token)


def masks(contents: Contents, held: Holdings) -> set[str]:
    """Learn, from the state as the script made it, which weights hold infinities by design."""
    known = _finite.addresses(held)
    found = (_finite.masks_in(s, _finite.weights_in(s, known, ())) for s in contents.parts.values())
    return set[str]().union(*found)


def watch_finite(contents: Contents, held: Holdings, masks: set[str], was_finite: bool) -> None:
    """Have the writer look for weights that are not finite."""
    known = _finite.addresses(held)
    weights = {role: _finite.weights_in(s, known, masks) for role, s in contents.parts.items()}

    def first(contents: Contents) -> str | None:
        for role, own in weights.items():
            if was_finite and role in contents.changed:
                own = {name: own[name] for name in own.keys() & contents.changed[role]}
            if name := _finite.first_non_finite(contents.parts[role], own):
                return name
        return None

    def review(contents: Contents, ranks: Any) -> None:
        contents.non_finite = next(filter(None, ranks.each(partial(first, contents))), None)

    contents.review = review


def read(
    path: str, state: RunState, group: Group, reset: Collection[str] = ()
) -> tuple[Saved, Run]:
    """Read and verify this rank's part of a checkpoint, but for `reset`. The run is untouched."""
    with Archive(path) as archive:
        about = _about(archive)
        names = {name for name in about["names"] if not is_reserved(name)}
        for name in set(reset) - names - state.entries.keys():
            raise ArgumentError(
                f"reset names {name!r}, which is neither in state nor in {path}. "
                + suggestion(name, state.entries)
            )
        if names - set(reset) != state.entries.keys() - set(reset):
            raise CheckpointError(
                f"{path} holds {sorted(names)}, but state has {sorted(state.entries)}. Give the "
                "same names for the same kinds of object, or choose another directory to start "
                "afresh. With start_from, list the names that differ in reset."
            )
        devices = {tensor.device for tensor in state.holdings().tensors.values()}
        here = partial(_device_here, devices, group.size > 1 or about["world_size"] > 1)

        def get(key: str) -> object:
            is_copied = state.is_replicated(key) or key == GRADIENTS
            return archive.load(key, Options("cpu" if is_copied else here), merge=False)

        saved = Saved.read(path, get, group.rank, skip=reset)
    if archive.is_sharded:
        from netwright._state._shards import fill

        for name, value in saved.states.items():
            try:
                template = state.template(saved, name)
            except NetwrightError as error:  # from the user's state_dict: no sign of damage here
                raise CheckpointError(f"state[{name!r}] cannot be read: {error}") from error
            saved.states[name] = fill(value, template, path)
    return saved, cast("Run", saved.about)


def _device_here(used: Collection[torch.device], has_ranks: bool, saved: str) -> str:
    """Say where a tensor goes that was saved on a device, which may have been another rank's."""
    device = torch.device(saved)
    if device.index is None or device in used:
        return saved
    if alike := sorted(str(own) for own in used if own.type == device.type):
        return alike[0] if has_ranks else saved
    current = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    if current is None or current.type != device.type:
        return "cpu"
    return f"{device.type}:{torch.accelerator.current_device_index()}" if has_ranks else saved


def _about(archive: Archive) -> About:
    keys = archive.keys()
    about = archive.load(RESERVED) if RESERVED in keys else None
    if not isinstance(about, dict) or not about.keys() >= {"steps", "names", "world_size"}:
        raise CheckpointError(
            f"{archive.path} is no checkpoint that can be resumed: a Checkpointer did not write "
            "it. To start from its weights, read them with nw.load before the with block."
        )
    return cast("About", about)
