"""A run's state as a checkpoint: one archive, or an index and a shard for each rank."""

import secrets
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import torch

from netwright._io.urls import redacted
from netwright._state._internal import GRADIENTS, RunState, Saved, is_dtensor
from netwright.archive._internal import Options, Piece, Sharded, Snapshot
from netwright.checkpoint._review import Review
from netwright.errors import CheckpointError
from netwright.parallel._internal import Group
from netwright.store._internal import Archive, Contents

_ABOUT = "netwright"


def take(
    state: RunState,
    group: Group,
    capture: Callable[[], dict[str, object]],
    about: Mapping[str, Any],
    *,
    metrics: Mapping[str, float] | None = None,
    extra: Callable[[], Mapping[str, object]] = dict,
    everywhere: bool = False,
    presume: bool = False,
    was_finite: bool = False,
) -> Contents:
    """Gather the state from all ranks. The snapshots still refer to the tensors' memory.

    With `presume`, and unless there are metrics, ranks that have always agreed on a large tensor
    compare it in the background, and the write fails with `DivergedError` if they agree no more.
    With `was_finite`, only the weights that have changed are searched for NaNs.
    """

    def split(dtype: str, shape: list[int], pieces: list[Any]) -> Sharded:
        files = ((Piece.file_of(rank, token), key, window) for rank, key, window in pieces)
        return Sharded(
            dtype, shape, [Piece(f, key, [*w.offsets], [*w.sizes], w.step) for f, key, w in files]
        )

    def begin() -> tuple[str, Mapping[str, float] | None]:
        states.update(capture())
        return secrets.token_hex(4), metrics

    def snapshots() -> dict[str, Snapshot]:
        whole.update(extra())  # it may draw random numbers, so it comes after the capture
        found = {"shard": Snapshot(parts.boxes)} if parts.has_files else {}
        return found | ({"archive": Snapshot(whole)} if everywhere or not group.rank else {})

    states: dict[str, object] = {}
    (token, *_), given = zip(*group.each(begin), strict=True)
    agreed: Mapping[str, float] = next(filter(None, given), {})
    presume = presume and not agreed
    whole, parts = state.divide(states, group, split, presume=presume, everywhere=everywhere)
    whole[_ABOUT] |= about
    contents = Contents(
        group.own(snapshots),
        step=about["steps"],
        token=token,
        metrics=agreed,
        finished=about.get("finished", False),
        origin=about.get("origin"),
    )
    contents.review = Review(contents, state, parts.presumed, was_finite=was_finite)
    return contents


def read(
    path: str, state: RunState, group: Group, reset: Collection[str], amend: Collection[str]
) -> Saved:
    """Read and verify this rank's part of a checkpoint, but for `reset`.

    The run is untouched, but for its large shards.
    """
    with Archive(path, joins=False) as archive:
        about = _about(archive)
        state.check_names(Saved(path, {}, None, about), reset, amend)
        held = state.inventory()
        tensors = held.tensors.values()
        devices = {tensor.device for tensor in tensors}
        here = partial(_device_here, devices, group.size > 1 or about["world_size"] > 1)
        is_split_now = about["world_size"] == 1 < group.size and any(map(is_dtensor, tensors))

        def get(key: str) -> object:
            root = held.by_path.get((key,))
            if key != GRADIENTS and not isinstance(root, torch.nn.Module | torch.optim.Optimizer):
                return archive.load(key, Options(here), merge=False)
            if is_split_now:
                return archive.load_lazily(key, Options("cpu"))
            return archive.load(key, Options("cpu"), merge=False)

        def fetch(sharded: Sharded, window: Any, target: torch.Tensor) -> None:
            archive.shards.fill(target, sharded, window.ranges)

        saved = Saved.read(redacted(path), get, group.rank, skip=reset)
        if archive.is_sharded or is_split_now:
            state.assemble(saved, Sharded, fetch)
    return saved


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


def _about(archive: Archive) -> Any:
    keys = archive.keys()
    about = archive.load(_ABOUT) if _ABOUT in keys else None
    if not isinstance(about, dict) or not about.keys() >= {"steps", "names", "world_size"}:
        raise CheckpointError(
            f"{archive.path} is no checkpoint that can be resumed: a Checkpointer did not write "
            "it. To start from its weights, read them with nw.load before the with block."
        )
    return about
