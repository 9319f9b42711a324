"""Which checkpoints a run keeps. This is a policy only: it reads and removes nothing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Stored(NamedTuple):
    """A step's checkpoint. `base` is the one that it depends on, if any."""

    name: str
    step: int
    base: str | None
    is_finite: bool


@dataclass(frozen=True)
class Retention:
    """Keep the newest `keep`, each multiple of `every`, and the newest with finite weights."""

    keep: int | None
    every: int | None

    def prunable(self, stored: Sequence[Stored]) -> list[str]:
        """Return what nothing kept needs. Like `stored`, it goes from the newest.

        In that order a file goes before its base, so whatever a kill leaves can still be opened.
        """
        needed = {item.name for item in stored[: self.keep]}
        needed |= {item.name for item in stored if self.every and item.step % self.every == 0}
        needed |= {newest_finite(stored) or ""}
        for item in stored:
            if item.name in needed and item.base is not None:
                needed.add(item.base)
        return [item.name for item in stored if item.name not in needed]


def newest_finite(stored: Sequence[Stored]) -> str | None:
    return next((item.name for item in stored if item.is_finite), None)
