"""The order of one source's documents, in rounds that need no count and that readers can share.

A source is cut into *units* without reading it: ranges of bytes in files of lines, Parquet's row
groups, ranges of an index, and otherwise whole shards. A *lap* shuffles the units, and takes them
a *group* at a time. A *round* takes some *windows* of documents from each unit of the group, and
shuffles them together. All of this is part of the stored format, and never changes.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from netwright.data._checks import check_same
from netwright.data._order import MAX_SIZE, Key, derive_keys, permute
from netwright.data._streams import _listing
from netwright.data._streams._files import DataFile, in_threads
from netwright.data._streams._formats import PARQUET, Span, open_parquet
from netwright.data._streams._readers import START, WHOLE, FunctionReader, Mark, Reader
from netwright.data._streams._shards import Shards

WIDTH = 16  # the fewest windows in a round
_UNITS = 256  # that even a small source is cut into, so that ranks get even shares
_SMALLEST_RANGE = 4096
_BYTES_A_SAMPLE = 128  # of a range, for each sample of `buffer`
_SKIPPED = 2**24  # bytes of Parquet that a resume may pass over, or else a tenth of all


class Place(NamedTuple):
    """Where a round begins."""

    lap: int
    parts: tuple[int, ...] = ()  # the numbers at which shards were added during this lap
    part: int = 0
    unit: int = 0  # the group's first
    first: int = 0  # how many documents each of its units has given
    ended: int = 0  # a bit for each of them
    marks: tuple[tuple[int, int, int], ...] = ()  # for those that can seek: slot, sample, byte

    @property
    def is_past_lap(self) -> bool:
        return self.part > len(self.parts)


class Unit(NamedTuple):
    shard: int
    span: Span
    is_range: bool  # which is short, and is read in one window


class Window(NamedTuple):
    slot: int  # the unit's, in its group
    unit: Unit
    first: int
    stop: int
    mark: Mark


class Part(NamedTuple):
    """The units of shards that joined a run together."""

    ends: Any  # for each shard, how many units there are up to its last
    step: int  # the length of a range
    width: int  # units in a group


@dataclass
class Corpus:
    """A source of `Packed`."""

    shards: Shards[Any]  # or one shard that stands for a dataset with an index
    first_name: str  # under which it joined the run
    shuffle: bool
    most_names: int  # of shards, that its state has room for
    seed: int = 0
    width: int = WIDTH  # windows in a round

    def __post_init__(self) -> None:
        self._parts: dict[tuple[int, int], Part] = {}

    @property
    def key(self) -> Key:
        """What seeds the order and the user's functions."""
        return self.seed, self.first_name

    def windows(self, place: Place) -> list[Window]:
        """Return a round's windows."""
        live = [it for it in enumerate(self._group(place)) if not place.ended >> it[0] & 1]
        size = -(-self.shards._buffer // WIDTH)
        stop = place.first + size * (self.width // len(live))
        marks = {slot: Mark(*mark) for slot, *mark in place.marks}
        windows = []
        for slot, unit in live:
            if unit.is_range:
                windows.append(Window(slot, unit, 0, MAX_SIZE, START))
            else:
                mark = marks.get(slot, START)
                firsts = range(place.first, stop, size)
                windows += [Window(slot, unit, first, first + size, mark) for first in firsts]
        return windows

    def after(self, place: Place, windows: list[Window], marks: list[Mark | None]) -> Place:
        """Return the next round, given where each window left its unit, or None for at its end."""
        last = {window.slot: mark for window, mark in zip(windows, marks, strict=True)}
        if any(last.values()):
            return place._replace(
                first=max(window.stop for window in windows if not window.unit.is_range),
                ended=place.ended | sum(1 << slot for slot in last if last[slot] is None),
                marks=tuple((slot, *mark) for slot, mark in last.items() if mark and mark.offset),
            )
        part = self._part(*self._bounds(place))
        if place.unit + part.width < part.ends[-1]:
            return Place(place.lap, place.parts, place.part, place.unit + part.width)
        return Place(place.lap, place.parts, place.part + 1)

    def open(self, window: Window, lap: int) -> Reader:
        return self.shards._open(window.unit.shard, window.unit.span, window.mark)

    def name(self, window: Window) -> str:
        return self.shards._name(window.unit.shard)

    def _bounds(self, place: Place) -> tuple[int, int]:
        bounds = 0, *place.parts, len(self.shards._shards)
        return bounds[place.part], bounds[place.part + 1]

    def _group(self, place: Place) -> Iterator[Unit]:
        start, stop = self._bounds(place)
        ends, step, width = self._part(start, stop)
        numbers = np.arange(place.unit, min(place.unit + width, ends[-1]))
        if self.shuffle:
            keys = derive_keys("units", *self.key, place.lap, place.part)
            numbers = permute(keys, int(ends[-1]), numbers)
        shards = ends.searchsorted(numbers, "right")
        offsets = numbers - np.where(shards, ends[shards - 1], 0)
        for shard, offset in zip((start + shards).tolist(), offsets.tolist(), strict=True):
            if self._has_ranges(shard):
                yield Unit(shard, Span(offset * step, (offset + 1) * step), True)
            else:
                span = Span(offset, offset + 1) if shard in self._row_groups else WHOLE
                yield Unit(shard, span, False)

    def _part(self, start: int, stop: int) -> Part:
        if (start, stop) not in self._parts:
            sizes = self.shards._bytes()[start:stop].tolist()
            step = self._step(sum(sizes))
            has_ranges = [*map(self._has_ranges, range(start, stop))]
            counts = [
                -(-size // step) if is_cut else self._row_groups.get(shard, 1)
                for shard, size, is_cut in zip(range(start, stop), sizes, has_ranges, strict=True)
            ]
            ends = np.cumsum(np.maximum(counts, 1))
            width = self.width if self.shuffle or all(has_ranges) else 1
            if start in self._row_groups:  # a resume skips through every row group that is open
                fitting = max(_SKIPPED, sum(sizes) // 10) * int(ends[-1]) // sum(sizes)
                width = min(width, max(1, fitting))
            self._parts[start, stop] = Part(ends, step, width)
        return self._parts[start, stop]

    def _step(self, total: int) -> int:
        return max(_SMALLEST_RANGE, min(total // _UNITS, _BYTES_A_SAMPLE * self.shards._buffer))

    def _has_ranges(self, shard: int) -> bool:
        file = self.shards._shards[shard]
        return isinstance(file, DataFile) and file.format.is_lines and file.codec is None

    @cached_property
    def _row_groups(self) -> dict[int, int]:
        """How many each Parquet file has, from its footer."""
        files = {
            number: file
            for number, file in enumerate(self.shards._shards)
            if isinstance(file, DataFile) and file.format is PARQUET
        }
        return dict(zip(files, in_threads(_count_row_groups, files.values()), strict=True))

    def pace(self) -> tuple[float, float]:
        """Return about how much of the source a token is, and a document. It only orders them."""
        if size := int(self.shards._bytes().sum()):
            return 4 / size, 0
        if not self.shards._is_counted:
            return 0, 1 / max(1, len(self.shards))
        return 1e-6 / len(self.shards._shards), 0

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What a state keeps of this source."""
        return self._contents() | {"buffer": self.shards._buffer, "name": self.first_name}

    def adopt(self, saved: Mapping[str, Any], owner: str, amend: bool) -> int:
        """Take over a saved source's order, and return how many of the shards it knows."""
        self.shards, known = self._fitted(saved, owner, amend)
        self.shards._buffer = saved["buffer"]
        self.first_name = saved["name"]
        return known

    def _contents(self) -> dict[str, Any]:
        found = _listing.identity(self.shards, with_sizes=False)
        return found | _listing.short_names(self.shards, self.most_names)

    def _fitted(self, saved: Mapping[str, Any], owner: str, amend: bool) -> tuple[Shards[Any], int]:
        if "shards" not in saved:  # it was a dataset with an index
            check_same(saved, self._contents(), owner)
        return _listing.fitted(saved, self.shards, owner, amend, with_sizes=False)


def _count_row_groups(file: DataFile) -> int:
    with file.opened() as opened:
        return int(open_parquet(opened).num_row_groups)


class IndexedCorpus(Corpus):
    """A dataset with an index, as one shard whose ranges are those of a permutation."""

    def open(self, window: Window, lap: int) -> Reader:
        (dataset,) = self.shards._shards
        start, stop = window.unit.span
        indices = np.arange(start, min(stop, len(dataset)))
        if self.shuffle:
            indices = permute(derive_keys("items", *self.key, lap), len(dataset), indices)
        return FunctionReader(self._items, indices.tolist(), type(dataset).__name__)

    def name(self, window: Window) -> str:
        return "an item"

    def _items(self, indices: list[int]) -> Any:
        (dataset,) = self.shards._shards
        if getattr(dataset, "__getitems__", None):
            return dataset.__getitems__(indices)
        return (dataset[index] for index in indices)

    def _part(self, start: int, stop: int) -> Part:
        size = len(self.shards)
        step = max(1, min(size // _UNITS, self.shards._buffer // WIDTH))
        return Part(np.array([max(1, -(-size // step))]), step, self.width)

    def _has_ranges(self, shard: int) -> bool:
        return True

    def _contents(self) -> dict[str, Any]:
        return {"size": len(self.shards)}

    def _fitted(self, saved: Mapping[str, Any], owner: str, amend: bool) -> tuple[Shards[Any], int]:
        check_same(saved, self._contents(), owner)
        return self.shards, 1
