"""What a writer is given: a checkpoint's contents, and the ranks that write it together."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from netwright.archive._internal import Snapshot

T = TypeVar("T")


class Ranks(Protocol):
    """If `work` raises on one rank, it raises on all."""

    rank: int = 0
    size: int = 1

    def each(self, work: Callable[[], T]) -> list[T]:
        """Return what `work` gives on each rank."""
        return [work()]

    def first(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0, and give all ranks its result."""
        return work()


class Alone(Ranks):
    """A lone process."""


@dataclass
class Contents:
    """What this rank writes of one checkpoint.

    Attributes:
        parts: On rank 0 the "archive", and on every rank or none its "shard".
        step: With `metrics`, `finished` and `origin`, rank 0's goes into the header.
        token: Is in the names of this save's shards.
        review: Is called in the background on every rank, on the copy that is to be written. It
            may run collectives, and set `non_finite`.
        non_finite: The name of a weight that holds a NaN or an infinity.
        changed: For each part, the blocks that changed since the last save, if that is known.
    """

    parts: dict[str, Snapshot]
    step: int
    token: str = ""
    metrics: Mapping[str, float] = field(default_factory=dict)
    finished: bool = False
    origin: Mapping[str, object] | None = None
    review: Callable[["Contents", Ranks], None] | None = None
    non_finite: str | None = None
    changed: dict[str, Collection[str]] = field(default_factory=dict)
