"""Decisions that the ranks of a run take together. A lone process is a group of one."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from netwright._private.torch.groups import timeout_of
from netwright.errors import CheckpointError, NetwrightError
from netwright.parallel._shares import rank, world_size

T = TypeVar("T")


class Group:
    """Talks over a gloo group of its own, so it never interleaves with training's collectives."""

    def __init__(self) -> None:
        self.size = world_size()
        self.rank = rank()
        self.handle: dist.ProcessGroup | None = None
        if self.size > 1:
            assert dist.group.WORLD is not None
            self.handle = dist.new_group(backend="gloo", timeout=timeout_of(dist.group.WORLD))

    def any(self, *flags: bool) -> list[bool]:
        """Say for each flag whether some rank has it set."""
        if self.size == 1:
            return list(flags)
        counts = torch.tensor(flags, dtype=torch.int32, device="cpu")
        dist.all_reduce(counts, group=self.handle)
        return [count > 0 for count in counts.tolist()]

    def each(self, work: Callable[[], T]) -> list[T]:
        """Return what `work` gives on each rank. If it raises on one, it raises on all."""
        try:
            result = work()
        except Exception as error:
            self._fail(error)
            raise
        return self._results(result)

    def first(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0, and give all ranks its result or its error."""
        results: list[Any] = self.each(lambda: None if self.rank else work())
        result: T = results[0]
        return result

    def own(self, work: Callable[[], T]) -> T:
        """Like `each`, but every rank keeps its result to itself, which takes one collective."""
        try:
            result = work()
        except Exception as error:
            self.any(True)
            self._fail(error)
            raise
        if self.any(False)[0]:
            self._results(None)
        return result

    def gather(self, value: T) -> list[T]:
        """Give rank 0 every rank's value, and the others an empty list."""
        if self.size == 1:
            return [value]
        values: list[Any] = [] if self.rank else [None] * self.size
        dist.gather_object(value, values or None, dst=0, group=self.handle)
        return values

    def _fail(self, error: Exception) -> None:
        """Take the place of `_results`, which then raises on the other ranks."""
        if self.size > 1:
            kind = type(error) if isinstance(error, NetwrightError) else CheckpointError
            failure = kind(f"Rank {self.rank}: {error}")
            dist.all_gather_object([None] * self.size, (None, failure), group=self.handle)

    def _results(self, result: T) -> list[T]:
        outcomes: list[tuple[T, Exception | None]] = [(result, None)] * self.size
        if self.size > 1:
            dist.all_gather_object(outcomes, (result, None), group=self.handle)
        for _, failure in outcomes:
            if failure is not None:
                raise failure
        return [each for each, _ in outcomes]

    def close(self) -> None:
        if self.handle is not None and dist.is_initialized():
            dist.destroy_process_group(self.handle)
