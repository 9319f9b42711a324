"""A third party's sampler or iterable dataset as a loader's source. Its position is per rank."""

import copy
import itertools
import time
from collections.abc import Iterator, Mapping, Sized
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, cast

import torch.distributed as dist
from torch.utils.data import get_worker_info

from netwright.data._checks import check_same
from netwright.data._cursor import Bookmark, Progress, States
from netwright.data._dataset_state import DatasetState
from netwright.data._digest import attributes
from netwright.data._loader._sampler_source import IndexFetcher
from netwright.data._loader._source import (
    IDLE,
    OWNER,
    Fetcher,
    Plan,
    PlannedRoute,
    Reply,
    Route,
    Setting,
    Source,
    length,
)
from netwright.data._loader._third_party import Reading, ThirdParty, own_generator
from netwright.data._order import MAX_SIZE, Key, derive_keys
from netwright.data._samplers._sampler import StreamSampler, refuse_unsharded
from netwright.data._seeding import Seeder


def _describe(third_party: ThirdParty, setting: Setting) -> dict[str, object]:
    return {
        "kind": type(third_party.source).__name__,
        "world_size": setting.world_size,
        "rank": setting.rank,
        "size": length(third_party.source),
        "own_state": third_party.stateful,
    }


def _check_continues(saved: Mapping[str, object], own: dict[str, object], at: Progress) -> None:
    """Refuse another topology, unless the state lies between epochs and carries nothing over."""
    under_way = at.position or any(at.bookmarks)
    own["own_state"] = saved.get("own_state") or own["own_state"]
    check_same(saved, own if under_way else {"kind": own["kind"]}, OWNER)


def _check_distinct(iterable: object, opening: int | None, setting: Setting) -> None:
    """Refuse an iterable that begins with the same items on all ranks.

    The ranks compare through the process group's store, since one may use a loader by itself.
    """
    if opening is None or not setting.is_by_default or not setting.has_other_ranks:
        return
    store = cast(dist.ProcessGroup, dist.group.WORLD).get_group_store()
    number = store.add(f"netwright/openings/{setting.rank}", 1)
    keys = [f"netwright/opening/{number}/{rank}" for rank in range(setting.world_size)]
    store.set(keys[setting.rank], str(opening))
    deadline = time.monotonic() + 1  # the last rank to come compares in any case
    while not store.check(keys) and time.monotonic() < deadline:
        time.sleep(0.01)
    if store.check(keys) and len(set(store.multi_get(keys))) == 1:
        what = f"{type(iterable).__name__} begins with the same items on every rank"
        refuse_unsharded(what, setting.world_size, "Shard it by rank, or use nw.data.Shards.")


class _Kept:
    """What a sampler without a `state_dict` keeps from epoch to epoch: RNGs and counters."""

    def __init__(self, sampler: object, dataset: object) -> None:
        self._sampler = sampler
        others = dataset, own_generator(sampler)
        self._rngs = DatasetState({"sampler": sampler}, rngs_only=True, ignored=others)

    def capture(self) -> States:
        found = attributes(self._sampler).items()
        return self._rngs.capture() | {name: value for name, value in found if type(value) is int}

    def restore(self, kept: States) -> None:
        self._rngs.restore(kept)
        self._rngs.missing = {}
        for name, value in kept.items():
            if type(value) is int:
                object.__setattr__(self._sampler, name, value)


def _differing(kept: States, other: States) -> States:
    return {name: value for name, value in kept.items() if value != other.get(name)}


class ThirdPartySampler(Source):
    """A sampler, or if `yields_batches` a batch sampler."""

    third_party: ThirdParty

    def __init__(self, sampler: object, dataset: object, yields_batches: bool) -> None:
        self.third_party = ThirdParty(sampler)
        self._yields_batches = yields_batches
        self._kept = _Kept(None if self.third_party.stateful else sampler, dataset)
        self._built = self._kept.capture()
        self._undo: dict[int, States] = {}  # for the first draw of the epoch that was read last

    def describe(self, setting: Setting) -> dict[str, object]:
        kept = _differing(self._kept.capture(), self._built)
        return self._identity(setting) | ({"kept": kept} if kept else {})

    def _identity(self, setting: Setting) -> dict[str, object]:
        return _describe(self.third_party, setting) | {"batched": self._yields_batches}

    def adopt(
        self, saved: Mapping[str, Any], at: Progress, setting: Setting, amend: bool
    ) -> Progress:
        _check_continues(saved, self._identity(setting), at)
        if "kept" in saved:
            self._undo = {}
            # One rank's RNGs would give every rank the same order.
            if (saved["rank"], saved["world_size"]) == setting.dealt:
                self._kept.restore(saved["kept"])
        return at

    def route(self, start: Progress, setting: Setting) -> Route:
        return PlannedRoute(self._plan(start, setting), start, IndexFetcher(setting))

    def _plan(self, now: Progress, setting: Setting) -> Plan:
        bookmark = now.bookmarks[0] if now.bookmarks else None
        if bookmark is None:
            self._kept.restore(self._undo.get(now.epoch, {}))  # after a peek
        elif not bookmark["done"]:
            self._kept.restore(bookmark.get("kept", {}))  # a replay begins as the reading did
        kept = self._kept.capture()
        self._undo = {}
        # No rank in the key: a sampler that shards a shuffle needs the same one on all ranks.
        reading = Reading(self.third_party, ("sampler", setting.seed), now.epoch, bookmark)
        yield from [IDLE] * now.copies.turn
        while True:
            items = reading.draw(setting.batch_size, list)
            _check_distinct(self.third_party.source, reading.opening(), setting)
            place = reading.bookmark()
            if kept:
                place["kept"] = kept
                self._undo = self._undo or {now.epoch: _differing(kept, self._kept.capture())}
            if not items or (setting.drop_last and len(items) < setting.batch_size):
                break
            indices = items[0] if self._yields_batches else items
            key = "batch", setting.seed, setting.rank, now.epoch, now.position
            count = len(indices) if isinstance(indices, Sized) else 1
            now = now.after(now.position + count, (place,))
            yield (indices, key), (now, 1)
        yield None, (now._replace(bookmarks=(place,) * self.third_party.stateful), 0)


class Stream(Source):
    """An iterable dataset, of which each worker on each rank reads its own copy."""

    third_party: ThirdParty

    def __init__(self, dataset: object, counter: StreamSampler | None = None) -> None:
        self.sampler = counter
        self.third_party = ThirdParty(dataset, is_counted=counter is not None)

    def describe(self, setting: Setting) -> dict[str, object]:
        ours = {"num_workers": setting.num_workers, "epoch_size": length(self.sampler)}
        return _describe(self.third_party, setting) | ours

    def adopt(
        self, saved: Mapping[str, Any], at: Progress, setting: Setting, amend: bool
    ) -> Progress:
        own = self.describe(setting)
        if {saved.get("num_workers"), setting.num_workers} == {0, 1}:
            del own["num_workers"]  # either way there is one copy of the stream
        _check_continues(saved, own, at)
        return at

    def route(self, start: Progress, setting: Setting) -> Route:
        self.third_party.set_epoch(start.epoch)
        return _StreamRoute(self, start, setting)


class _StreamTask(NamedTuple):
    size: int  # items to draw
    # The first task of a pass for each worker opens the stream: (key, epoch, bookmark).
    opening: tuple[Key, int, Bookmark | None] | None


@dataclass
class _StreamFetcher(Fetcher):
    stream: ThirdParty
    _last: tuple[list[object], Seeder] = field(init=False)
    repeated = "collate_fn"

    def fetch(self, task: _StreamTask) -> Reply:
        if task.opening is not None:
            key, epoch, _ = task.opening
            if (worker := get_worker_info()) is not None:
                # Streams shuffle by this seed, so a persistent worker's must follow the epoch.
                seed = (derive_keys(*key[:-1], epoch)[0] >> 2) + worker.id
                object.__setattr__(worker, "seed", seed)
            self._reading = Reading(self.stream, *task.opening)
        if not task.size:
            return Reply()
        return self._reading.draw(task.size, partial(self._finish, task.size))

    def repeat(self, task: _StreamTask) -> Reply:
        """Collate the last items again, since the stream cannot go back."""
        items, seeder = self._last
        return seeder.call(None, seeder.resume, self._finish, task.size, items)

    def _finish(self, count: int, items: list[object]) -> Reply:
        if self.may_repeat:
            self.seeder.pause()
            self._last = items, copy.deepcopy(self.seeder)
        reading = self._reading
        reply = Reply(bookmark=reading.bookmark(), opening=reading.opening())
        reply.inexact = reading.inexact()
        if items and not (self.setting.drop_last and len(items) < count):
            reply.batch = self.setting.collate(items)
            reply.items = len(items)
        return reply


class _StreamRoute(Route):
    """Torch gives task `n` to worker `n % workers`, so the numbers address the workers."""

    def __init__(self, stream: Stream, start: Progress, setting: Setting) -> None:
        self._stream = stream.third_party
        self._setting = setting
        self._bookmarks = list(
            start.bookmarks if any(start.bookmarks) else [None] * setting.workers
        )
        self._running = set(range(setting.workers))
        self._unanswered: dict[int, int] = {}  # items asked for, by task
        self.now = start
        self.fetcher = _StreamFetcher(setting, self._stream)
        self.tasks = self._tasks(start, MAX_SIZE if stream.sampler is None else len(stream.sampler))

    def _tasks(self, start: Progress, limit: int) -> Iterator[_StreamTask]:
        setting = self._setting
        workers = setting.workers
        turn = start.turn
        smallest = setting.batch_size if setting.drop_last else 1
        for number in itertools.count():
            left = limit - self.now.position - sum(self._unanswered.values())
            if not self._running or (left < smallest and not self._unanswered):
                return
            opening = None
            if number < workers:
                key = "stream", setting.seed, setting.rank, number
                opening = key, start.epoch, self._bookmarks[number]
            count = 0
            # A stream may give less than it was asked for, so the size of an epoch's last batch
            # is known only once the others are in. Until then the workers get empty tasks.
            size_is_known = left >= setting.batch_size or not self._unanswered
            if number % workers == turn and size_is_known:
                count = self._unanswered[number] = min(setting.batch_size, left)
                turn = (turn + 1) % workers
            yield _StreamTask(count, opening)

    def advance(self, replies: Iterator[Reply]) -> list[object] | None:
        workers = len(self._bookmarks)
        for reply in replies:
            number = reply.number
            self._unanswered = {task: n for task, n in self._unanswered.items() if task > number}
            if reply.bookmark is None:
                continue
            worker = number % workers
            self._bookmarks[worker] = reply.bookmark
            if not worker:
                _check_distinct(self._stream.source, reply.opening, self._setting)
            if reply.bookmark["done"]:
                self._running.discard(worker)
            if reply.items:
                position = self.now.position + reply.items
                self.now = self.now.after(position, tuple(self._bookmarks), (worker + 1) % workers)
                return [reply.batch]
        self.now = self._end()
        return None

    def _end(self) -> Progress:
        """Keep the bookmarks that bear on the next epoch."""
        if not self._stream.stateful:
            return self.now._replace(bookmarks=(), turn=0)
        # As in PyTorch, new workers start from fresh copies of a stream that ran to its end.
        is_renewed = self._setting.num_workers and not self._setting.persistent_workers
        kept = tuple(None if it and it["done"] and is_renewed else it for it in self._bookmarks)
        return self.now._replace(bookmarks=kept, turn=self.now.turn if self._running else 0)
