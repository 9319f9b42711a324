"""One optimizer step's worth of micro-batches."""

from collections.abc import Iterator, Sequence
from typing import Generic, TypeVar

Batch = TypeVar("Batch")


class Step(Generic[Batch]):
    """What a loader with `micro_batches` yields. Iterating over it gives this rank's batches."""

    def __init__(self, batches: Sequence[Batch], size: int, seed: int) -> None:
        self._batches = batches
        self.size = size
        self._seed = seed

    def __iter__(self) -> Iterator[Batch]:
        return iter(self._batches)

    def __len__(self) -> int:
        return len(self._batches)

    def _check_used(self) -> None:
        """Raise if `accumulate` was left before its end."""
