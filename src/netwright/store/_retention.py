"""Which checkpoints a run keeps. This is a policy only: it reads and removes nothing."""

import math
from collections.abc import Collection, Mapping, Sequence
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

    def best_of(self, stored: Sequence[Checkpoint]) -> list[Checkpoint]:
        """Return the best, of which the older wins a tie. `stored` goes from the newest."""
        scored = [c for c in reversed(stored) if _is_sound(c) and self.score(c.metrics) < math.inf]
        scored.sort(key=lambda checkpoint: self.score(checkpoint.metrics))
        return scored[: self.best[2]] if self.best else []

    def wanted(self, stored: Sequence[Checkpoint]) -> set[str]:
        """Return those that are kept for now. What they depend on is not counted."""
        finite = [checkpoint for checkpoint in stored if _is_sound(checkpoint)]
        kept = *stored[: self.keep or 1], *finite[:1], *self.best_of(stored)
        return {checkpoint.name for checkpoint in kept} | set(self.spared)

    def is_lasting(self, checkpoint: Checkpoint) -> bool:
        """Say whether one is kept for good."""
        return self.keep is None or bool(self.every and (checkpoint.step or 0) % self.every == 0)


def _is_sound(checkpoint: Checkpoint) -> bool:
    return checkpoint.is_finite and checkpoint.error is None


def _is_count(value: object) -> bool:
    return value is not True and isinstance(value, Integral) and int(value) > 0
