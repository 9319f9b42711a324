"""What is known of a tensor while an axis is being freed."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from netwright._onnx.distance import distance


class Axis(NamedTuple):
    """An axis whose size depends on the one being freed."""

    position: int
    old: int
    new: int


class Source(NamedTuple):
    """A tensor's axis, from which the rewritten net can read a size when it runs."""

    value: ir.Value
    axis: Axis


@dataclass
class Pair:
    """A tensor's contents when the freed axis has its old size, and when it has another.

    For a batch, the new input is several old ones in a row, of which `old` is the last.
    """

    old: object
    new: object
    is_fed: bool = False  # its contents, not just its shape, depend on some input
    is_freed: bool = False  # and that input is one whose axis is being freed
    is_mixed: bool = False  # it is not what its rows give alone, here or further up
    # How many elements precede the freed axis, in an axis that it was merged into: one number for
    # each order that the contents allow.
    strides: tuple[int, ...] = ()

    @classmethod
    def computed(cls, old: object, new: object, sources: Sequence["Pair"]) -> "Pair":
        is_fed, is_freed = any(p.is_fed for p in sources), any(p.is_freed for p in sources)
        return cls(old, new, is_fed, is_freed, any(p.is_mixed for p in sources))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.old.shape if isinstance(self.old, np.ndarray) else ()

    @property
    def axes(self) -> list[Axis]:
        old, new = self.old, self.new
        if not isinstance(old, np.ndarray) or not isinstance(new, np.ndarray):
            return []
        sizes = zip(old.shape, new.shape, strict=True) if old.ndim == new.ndim else ()
        return [Axis(position, a, b) for position, (a, b) in enumerate(sizes) if a != b]

    @property
    def is_same(self) -> bool:
        return self.old is self.new or distance(self.old, self.new) == 0

    def last_rows(self, rows: int) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each place that a batch of `rows` could have, with its last row there."""
        if len(self.axes) != 1 or (axis := self.axes[0]).new != axis.old * rows:
            return
        assert isinstance(self.new, np.ndarray)
        before = math.prod(self.shape[: axis.position])
        small = [n for n in range(1, math.isqrt(axis.old) + 1) if not axis.old % n]
        for factor in sorted({*small, *(axis.old // n for n in small)}) if self.new.size else ():
            outer = before * factor
            yield outer, self.new.reshape(outer, rows, -1)[:, -1].reshape(self.shape)
