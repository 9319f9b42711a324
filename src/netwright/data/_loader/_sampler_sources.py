"""Samplers as a loader's source: ours, whose position all ranks share, and third-party ones."""

from collections.abc import Callable, Mapping, Sized
from typing import Any

from netwright.data._checks import check_same
from netwright.data._cursor import Progress
from netwright.data._loader._fetchers import Fetcher, IndexFetcher, IndexTask
from netwright.data._loader._source import OWNER, Plan, PlannedRoute, Route, Setting, length
from netwright.data._loader._third_party import Reading, ThirdParty
from netwright.data._samplers._sampler import Sampler


class OwnSampler:
    """One of our samplers. One that yields whole batches has a `batch_size` of 1."""

    third_party = None

    def __init__(self, sampler: Sampler[Any], batch_size: int, drop_last: bool) -> None:
        self.sampler, self._batch_size, self._drop_last = sampler, batch_size, drop_last

    def describe(self, setting: Setting) -> dict[str, object]:
        return self.sampler._identity() | self.sampler._seed_entry()

    def adopt(self, saved: Mapping[str, object], at: Progress, setting: Setting) -> Progress:
        self.sampler._adopt({"seed": setting.seed, **saved}, at.position, OWNER)
        if not at.position:
            return at
        # Counted from the end, so that the last batch has the last index at any batch size.
        index = self._batches(0) - self._batches(at.position) - 1
        return at._replace(batch_index=index, bookmarks=())

    def route(self, start: Progress, setting: Setting) -> Route:
        return PlannedRoute(self._plan(start, setting), start)

    def fetcher(
        self, dataset: Any, collate: Callable[[Any], object], *, batched: bool
    ) -> Fetcher[Any]:
        return IndexFetcher(dataset, collate, batched=batched)

    def _batches(self, position: int) -> int:
        whole, rest = divmod(self.sampler._remaining(position), self._batch_size)
        return whole + (rest > 0 and not self._drop_last)

    def _plan(self, start: Progress, setting: Setting) -> Plan:
        sampler, size = self.sampler, self._batch_size
        epoch, position, batches, index = start[:4]
        left = min(sampler._remaining(position), self._batches(position) * size)
        yield from [None] * start.copies.turn
        while count := min(left, max(1, sampler._block_size // size) * size):
            left -= count
            for indices in sampler._batches(epoch, position, count, size):
                key = "batch", setting.seed, setting.rank, epoch, position
                position, batches, index = sampler._after(position, size), batches + 1, index + 1
                yield IndexTask(indices, key, True), Progress(epoch, position, batches, index)
        return Progress(epoch, position, batches, index)


class ThirdPartySampler:
    """Any other sampler, or with `batch_size=None` a batch sampler. Its position is per rank."""

    def __init__(self, sampler: object, batch_size: int | None, drop_last: bool) -> None:
        self.third_party = ThirdParty(sampler)
        self._batch_size, self._drop_last = batch_size, drop_last

    def describe(self, setting: Setting) -> dict[str, object]:
        return describe(self.third_party, setting) | {"batched": self._batch_size is None}

    def adopt(self, saved: Mapping[str, object], at: Progress, setting: Setting) -> Progress:
        check_continues(saved, self.describe(setting), at)
        return at

    def route(self, start: Progress, setting: Setting) -> Route:
        return PlannedRoute(self._plan(start, setting), start)

    def fetcher(
        self, dataset: Any, collate: Callable[[Any], object], *, batched: bool
    ) -> Fetcher[Any]:
        return IndexFetcher(dataset, collate, batched=batched)

    def _plan(self, now: Progress, setting: Setting) -> Plan:
        bookmark = now.bookmarks[0] if now.bookmarks else None
        # No rank in the key: a sampler that shards a shuffle needs the same one on all ranks.
        reading = Reading(self.third_party, ("sampler", setting.seed), now.epoch, bookmark)
        count = self._batch_size or 1
        yield from [None] * now.copies.turn
        while True:
            items = reading.draw(count, list)
            if not items or (self._drop_last and len(items) < count):
                return now._replace(bookmarks=(reading.bookmark(),) * self.third_party.stateful)
            indices = items if self._batch_size else items[0]
            key = "batch", setting.seed, setting.rank, now.epoch, now.position
            position = now.position + (len(indices) if isinstance(indices, Sized) else 1)
            place = now.epoch, position, now.batches + 1, now.batch_index + 1
            now = Progress(*place, bookmarks=(reading.bookmark(),))
            yield IndexTask(indices, key, False), now


def describe(third_party: ThirdParty, setting: Setting) -> dict[str, object]:
    return {
        "kind": type(third_party.source).__name__,
        "world_size": setting.world_size,
        "rank": setting.rank,
        "size": length(third_party.source),
        "own_state": third_party.stateful,
    }


def check_continues(saved: Mapping[str, object], own: Mapping[str, object], at: Progress) -> None:
    """Refuse another topology, unless the state lies between epochs and carries nothing over."""
    under_way = at.position or any(at.bookmarks)
    check_same(saved, own if under_way else {"kind": own["kind"]}, OWNER)
