"""Average the weights of a run's last checkpoints, a tensor at a time and without torch."""

import re
from collections.abc import Hashable
from contextlib import ExitStack

import numpy as np

from netwright._io.outputs import check_outputs
from netwright._wording import count_text
from netwright.errors import ArgumentError, CheckpointError
from netwright.store._archive import Archive
from netwright.store._checkpoint import Checkpoint
from netwright.store._directory import Directory


def average(run: Directory, last: int, key: Hashable, output: str) -> list[Checkpoint]:
    """Write the mean of a state dict over the `last` checkpoints, and return those.

    Floating-point tensors are summed in float64. Everything else is taken from the newest.
    """
    chosen = _last(run, last)
    with ExitStack() as stack:
        archives = [stack.enter_context(Archive(checkpoint.path)) for checkpoint in chosen]
        check_outputs([output], [file for archive in archives for file in archive.files()])
        tensors = [_Tensors(archive, key) for archive in archives]
        for other in tensors[:-1]:
            other.check_fits(tensors[-1])

        def mean(name: Hashable) -> np.ndarray:
            newest = tensors[-1].read(name)
            if not re.search("float|complex", newest.dtype.name):
                return newest
            total = np.zeros(newest.shape, complex if newest.dtype.kind == "c" else float)
            with np.errstate(invalid="ignore"):  # a mask may hold infinities
                for other in tensors[:-1]:
                    total += other.read(name)
                total += newest
                total /= len(tensors)
            return total.astype(newest.dtype)

        archives[-1].write(output, key, mean)
    return chosen


def _last(run: Directory, count: int) -> list[Checkpoint]:
    by_step: dict[int | None, Checkpoint] = {}  # Lightning may keep a step under two names
    for checkpoint in map(run.checkpoint, run.names()):
        if checkpoint.error or not checkpoint.is_finite:
            cause = checkpoint.error or f"The weights in {checkpoint.path} are not finite."
            raise CheckpointError(f"{cause} Move it away to average the others.")
        by_step.setdefault(checkpoint.step, checkpoint)
        if len(by_step) == count:
            return [*reversed(by_step.values())]
    raise ArgumentError(
        f"{run.place} has {count_text(len(by_step), 'checkpoint')}, fewer than the {count} to "
        "average. Ask for fewer, or let the run keep more."
    )


class _Tensors:
    """The state dict of one checkpoint."""

    def __init__(self, archive: Archive, key: Hashable) -> None:
        self._path = archive.path
        self._reader, item = archive.select(key)
        self._items = self._reader.tensors(item)
        facts = {name: self._reader.facts(own) for name, own in self._items.items()}
        self._forms = {name: f"{own['dtype']} {own['shape']}" for name, own in facts.items()}
        for row in self._reader.rows(item):
            is_flat = row["depth"] == 1 and row["label"].startswith("[")  # under a plain key
            if "shape" in row and not is_flat and "_extra_state" not in row["path"]:
                raise ArgumentError(
                    f"{key!r} in {self._path} is no flat dict of tensors: it has {row['path']}. "
                    "Give the key of a model."
                )
        if not self._forms:
            raise ArgumentError(f"{key!r} in {self._path} has no tensors. Give the key of a model.")

    def check_fits(self, newest: "_Tensors") -> None:
        for name in self._forms | newest._forms:
            own, other = (side._forms.get(name, "missing") for side in (self, newest))
            if own != other:
                raise CheckpointError(
                    f"{name!r} is {own} in {self._path}, but {other} in {newest._path}. "
                    "Average only checkpoints of one model."
                )

    def read(self, name: Hashable) -> np.ndarray:
        return np.asarray(self._reader.data(self._items[name]))
