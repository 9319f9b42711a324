"""Read an iterable that we did not write, a sampler or a stream, so that reading can resume.

A reading's bookmark holds the iterable's own state if it has one. Otherwise it lists the draws
made so far, and resuming repeats them under the same seeds, and refuses to go on unless they give
what they gave before. A stream whose state is known to leave something out is replayed too.
"""

import copy
import itertools
import pickle
import sys
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import InitVar, dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch.utils.data import IterableDataset

from netwright.data._cursor import Bookmark, States
from netwright.data._dataset_state import DatasetState, is_stateful
from netwright.data._digest import digest
from netwright.data._order import Key
from netwright.data._seeding import Seeder
from netwright.errors import StateError

T = TypeVar("T")
_NOTHING = object()
_TELLING = 32  # items
_RANDOM_MAP = (
    "The stream draws random numbers in a batched map, so only a replay can continue it, "
    "and with a StreamSampler there is none. Augment in collate_fn, or in a plain map."
)
_OLD_DATASETS = (
    "In this release of datasets, the stream's state_dict() can lose samples, so only a replay can "
    'continue it, and with a StreamSampler there is none. Run pip install "datasets>=5.1".'
)


def _steps(source: object, kind: str) -> list[Any]:
    """Find steps of Hugging Face's streams, also inside a class that passes their state on."""
    found = DatasetState({"source": source}).reachable()
    theirs = (step for _, step in found if type(step).__module__ == "datasets.iterable_dataset")
    return [step for step in theirs if kind in (base.__name__ for base in type(step).__mro__)]


def _loses_samples(source: object, maps: list[Any]) -> bool:
    """Say whether `datasets` misplaces a stream: before 5.1 after a map, and in 5.0.0 always."""
    if not (maps or _steps(source, "IterableDataset")):
        return False
    major, minor, patch = sys.modules["datasets"].__version__.split(".")[:3]
    return (int(major), int(minor)) < (5, 1) if maps else (major, minor, patch) == ("5", "0", "0")


def own_generator(sampler: object) -> torch.Generator | None:
    """Return the RNG that torch's samplers keep if they were given one."""
    for holder in (sampler, getattr(sampler, "sampler", None)):
        if isinstance(generator := getattr(holder, "generator", None), torch.Generator):
            return generator
    return None


class _FirstDraw(NamedTuple):
    epoch: int
    count: int  # type: ignore[assignment]
    state_before: object
    state_after: bytes


class ThirdParty:
    """An iterable, and what must be remembered from one reading of it to the next.

    Args:
        source: The iterable.
        is_counted: Whether a `StreamSampler` cuts it into epochs.
    """

    def __init__(self, source: Any, *, is_counted: bool = False) -> None:
        self.source = source
        # A shuffle buffer is not part of the state that Hugging Face's streams give.
        self.stateful = is_stateful(source) and not _steps(source, "BufferShuffledExamplesIterable")
        # Loading its state maps the last batch again, under other random numbers.
        maps = _steps(source, "MappedExamplesIterable") if self.stateful else []
        self.maps_ahead = any(step.batched for step in maps)
        self.flaw = _OLD_DATASETS if self.stateful and _loses_samples(source, maps) else None
        # A stream that carries on over counted epochs must stay in the order it started in.
        self.selects_epochs = not (is_counted and self.stateful)
        # So that a replay can be checked.
        self.is_hashed = bool(self.flaw or self.maps_ahead or not self.stateful)
        holders = (source, getattr(source, "sampler", None)) if self.selects_epochs else ()
        self._epoch_holders: list[Any] = [
            holder for holder in holders if hasattr(holder, "set_epoch")
        ]
        self.first_draw: _FirstDraw | None = None
        self.finished: tuple[int, int] | None = None  # the epoch and length of the last reading
        self._epoch_seen: object = None
        self._loaded: list[Any] = []
        self.chosen_epoch()

    def set_epoch(self, epoch: int) -> None:
        for holder in self._epoch_holders:
            holder.set_epoch(epoch)
        self.chosen_epoch()

    def chosen_epoch(self) -> int | None:
        """Return the epoch that the caller has set on the iterable since we last looked."""
        epoch = getattr(self._epoch_holders[-1], "epoch", None) if self._epoch_holders else None
        seen = self._epoch_seen
        self._epoch_seen = epoch
        return epoch if isinstance(epoch, int) and epoch != seen else None

    def state(self) -> object:
        return copy.deepcopy(self.source.state_dict())

    def load(self, state: object) -> None:
        self.source.load_state_dict(copy.deepcopy(state))
        self._loaded = _steps(self.source, "IterableDataset")

    def forget_loaded(self) -> None:
        """Keep Hugging Face's streams from starting every later pass at the loaded state too."""
        while self._loaded:
            self._loaded.pop().load_state_dict(None)


@dataclass
class Reading:
    """One pass over a third-party iterable."""

    _third_party: ThirdParty
    _key: Key  # seeds the draws, together with the epoch and the number of items drawn
    _epoch: int
    start: InitVar[Bookmark | None]  # one that ends an earlier epoch carries state into this one

    _items = _digest = 0
    _has_all_draws = True  # or it went on from a bookmark that did not list them
    _state: object = None
    _done = False

    def __post_init__(self, start: Bookmark | None) -> None:
        third_party = self._third_party
        self._flaw = third_party.flaw  # why its own state cannot continue this reading
        self._firsts: list[int] = []
        self._is_first = start is None and not self._epoch
        self._seeder = Seeder(own_generator(third_party.source))
        self._rngs: States = {}
        self._draws: list[tuple[int, int]] = []  # runs of equal draws: (items asked for, times)
        third_party.set_epoch(self._epoch)
        if isinstance(third_party.source, IterableDataset) and not third_party.stateful:
            # A replay must begin with the stream's own RNGs as the first reading did.
            rngs = DatasetState({"dataset": third_party.source}, rngs_only=True)
            if start is not None and "rngs" in start and not start["done"]:
                rngs.restore(start["rngs"])
            self._rngs = rngs.capture()
        if start is None:
            self._begin()
        elif start["done"] and start["epoch"] != self._epoch:
            self._follow(start)
        elif start["done"] or ("state" in start and "replay" not in start):
            self._jump_to(start)
        else:
            self._replay(start)

    def draw(self, count: int, finish: Callable[[list[object]], T]) -> T:
        """Draw up to `count` items. Return `finish(items)`, called under their seed."""
        key = (*self._key, self._epoch, self._items)
        return self._seeder.call(key, self._draw, count, finish)

    def bookmark(self) -> Bookmark:
        """Return the place after the last draw."""
        place: Bookmark = {"epoch": self._epoch, "items": self._items, "done": self._done}
        if self._third_party.stateful:
            place["state"] = self._state
        if self._flaw and self._has_all_draws and not self.inexact():
            place["replay"] = True
        if self._third_party.is_hashed and self._has_all_draws:
            place["draws"] = [list(run) for run in self._draws]
            place["hash"] = self._digest
        if self._rngs:
            place["rngs"] = self._rngs
        return place

    def inexact(self) -> str | None:
        """Return why no bookmark can continue this reading exactly, if that is known."""
        return None if self._third_party.selects_epochs else self._flaw

    def opening(self) -> int | None:
        """Return a hash of the run's first items, once: when there are enough to tell ranks by."""
        if not self._is_first or not (self._done or len(self._firsts) >= _TELLING):
            return None
        self._is_first = False
        return digest(self._firsts) if len(set(self._firsts)) > 1 else None

    def _draw(self, count: int, finish: Callable[[list[object]], T]) -> T:
        if self._done:
            return finish([])
        third_party = self._third_party
        watches = third_party.maps_ahead and not self._flaw
        rngs = watches and self._seeder.fingerprint()
        items = list(itertools.islice(self._iterator, count))
        third_party.forget_loaded()
        if watches and rngs != self._seeder.fingerprint():
            self._flaw = _RANDOM_MAP
        if self._is_first:
            self._firsts += map(digest, items[:_TELLING])
        if third_party.stateful:
            before = self._state
            self._state = third_party.state()
            if third_party.first_draw is None and not self._items:
                after = pickle.dumps(self._state)  # only ever compared, never loaded or stored
                third_party.first_draw = _FirstDraw(self._epoch, count, before, after)
        if third_party.is_hashed:
            times = self._draws.pop()[1] if self._draws and self._draws[-1][0] == count else 0
            self._draws.append((count, times + 1))
            self._digest = digest(items, self._digest)
        self._items += len(items)
        self._done = len(items) < count
        third_party.finished = (self._epoch, self._items) if self._done else None
        return finish(items)

    def _open(self) -> None:
        key = (*self._key, self._epoch, "open")
        self._iterator = self._seeder.call(key, iter, self._third_party.source)

    def _begin(self) -> None:
        """Start an epoch, undoing what a peek at it did to the iterable."""
        third_party = self._third_party
        first = third_party.first_draw
        if first is not None and first.epoch == self._epoch:
            # Some iterables start over by themselves, and their state describes whatever pass
            # came before. Loading that would skip items, so first try without it.
            self._open()
            self.draw(first.count, len)
            if pickle.dumps(self._state) != first.state_after:
                third_party.load(first.state_before)
            self._items = self._digest = 0
            self._draws = []
            self._done = False
        if third_party.stateful:
            self._state = third_party.state()
        self._open()

    def _follow(self, end: Bookmark) -> None:
        """Start an epoch from the state in which the one before left the iterable."""
        third_party = self._third_party
        if third_party.finished != (end["epoch"], end["items"]):
            # Loaded with the end of a pass, some iterables start the next one. Others yield the
            # nothing that remains, and start the next one only after that.
            third_party.load(end["state"])
            self._open()
            if self._seeder.call(self._key, next, self._iterator, _NOTHING) is not _NOTHING:
                third_party.load(end["state"])
            third_party.forget_loaded()
            third_party.set_epoch(self._epoch)
        self._state = end["state"]
        self._open()

    def _jump_to(self, bookmark: Bookmark) -> None:
        self._items = bookmark["items"]
        self._done = bookmark["done"]
        self._state = bookmark.get("state")
        if not self._done:
            self._has_all_draws = "draws" in bookmark
            self._draws = [(count, times) for count, times in bookmark.get("draws", ())]
            self._digest = bookmark.get("hash", 0)
            self._third_party.load(self._state)
            self._open()

    def _replay(self, bookmark: Bookmark) -> None:
        self._open()
        hashes = {"checksum": 0, "digest": 0}
        for count, times in bookmark["draws"]:
            for _ in range(times):
                items = self.draw(count, list)
                if "checksum" in bookmark:
                    hashes["checksum"] = _checksum(items, hashes["checksum"])
                if "digest" in bookmark:
                    hashes["digest"] = digest(items, hashes["digest"], sampled=True)
        hashes["hash"] = self._digest
        name = type(self._third_party.source).__name__
        if self._items != bookmark["items"]:
            raise StateError(
                f"The state was saved after {bookmark['items']:,} items of {name}, which now ends "
                f"after {self._items:,}. Restore the data as it was, or start the loader without "
                "this state."
            )
        if any(bookmark.get(kind, value) != value for kind, value in hashes.items()):
            raise StateError(
                f"{name} did not repeat the {self._items:,} items it gave before the state was "
                "saved, so continuing would lose or repeat samples. Build it as it was, and seed "
                "its shuffle. If it cannot repeat itself, give it state_dict() and "
                "load_state_dict(), or read its files with netwright.data.Shards."
            )


def _checksum(items: list[Any], previous: int) -> int:
    """Continue the checksum that release 0.1 kept of a sampler's integer indices."""
    if items and isinstance(items[0], list | tuple):
        items = list(itertools.chain.from_iterable(items))
    with suppress(TypeError, ValueError, OverflowError):
        return zlib.crc32(np.array(items, dtype="<i8").tobytes(), previous)
    return previous
