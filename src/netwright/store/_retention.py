"""Which checkpoints a run keeps. This is a policy only: it reads and removes nothing."""

import heapq
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Literal

from netwright.errors import ArgumentError
from netwright.store._checkpoint import Checkpoint


@dataclass(frozen=True)
class Retention:
    """Keeps the newest checkpoint with finite weights, and those that its fields say.

    Attributes:
        keep: How many of the newest, or None for all.
        every: Those whose step is a multiple of it.
        best: A metric's name, "min" or "max", and how many of the best by it.
        spared: Some names.
    """

    keep: int | None = 3
    every: int | None = None
    best: tuple[str, Literal["min", "max"], int] | None = None
    spared: Collection[str] = ()

    def __post_init__(self) -> None:
        if not (self.keep is None or _is_count(self.keep)):
            raise ArgumentError(f"keep is {self.keep!r}. Give 1 or more, or None to keep all.")
        if not (self.every is None or _is_count(self.every)):
            raise ArgumentError(f"keep_every is {self.every!r}. Give 1 or more steps, or None.")
        match self.best:
            case (str(), "min" | "max", count) if _is_count(count):
                pass
            case other if other is not None:
                raise ArgumentError(
                    f"keep_best is {other!r}. Give a metric's name, 'min' or 'max', and how many "
                    "to keep, as in ('loss', 'min', 3)."
                )

    def score(self, metrics: Mapping[str, float]) -> float:
        """Return a number that is lower for better metrics, and infinite for NaN or none."""
        if self.best is None:
            return math.inf
        name, mode, _ = self.best
        value = metrics.get(name, math.nan)
        return math.inf if math.isnan(value) else value if mode == "min" else -value

    def best_of(self, stored: Iterable[Checkpoint]) -> list[Checkpoint]:
        """Return the best. `stored` goes from the oldest, which wins a tie."""
        scored = (c for c in stored if c.is_sound and self.score(c.metrics) < math.inf)
        count = self.best[2] if self.best else 0
        return heapq.nsmallest(count, scored, lambda checkpoint: self.score(checkpoint.metrics))

    def is_lasting(self, checkpoint: Checkpoint) -> bool:
        """Say whether one is kept for good."""
        return self.keep is None or bool(self.every and (checkpoint.step or 0) % self.every == 0)


def _is_count(value: object) -> bool:
    return value is not True and isinstance(value, Integral) and int(value) > 0
