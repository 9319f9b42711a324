"""Samplers as a loader's source: ours, whose position all ranks share, and third-party ones."""

import copy
import time
from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any, NamedTuple, cast

import numpy as np
import torch.distributed as dist

from netwright.data._checks import check_same
from netwright.data._cursor import Progress
from netwright.data._loader._fetchers import IndexFetcher, IndexTask
from netwright.data._loader._source import (
    IDLE,
    OWNER,
    Delivery,
    Plan,
    PlannedRoute,
    Route,
    Setting,
    Source,
    has_other_ranks,
    in_steps,
    length,
)
from netwright.data._loader._third_party import Reading, ThirdParty
from netwright.data._samplers._sampler import Sampler, refuse_unsharded
from netwright.data._samplers._token_batches import TokenBatchSampler


class Batching(NamedTuple):
    size: int
    drop_last: bool

    def batches(self, sampler: Sampler[Any], position: int) -> int:
        """Return how many batches a sampler's rank gets from a position on."""
        whole, rest = divmod(sampler._remaining(position), self.size)
        return whole + (rest > 0 and not self.drop_last)

    def resumed(self, sampler: Sampler[Any], at: Progress, setting: Setting) -> Progress:
        """Count from the end, so that the last batch has the last index at any batch size."""
        if not at.position:
            return at
        total = setting.steps(self.batches(sampler, 0))
        left = setting.steps(self.batches(sampler, at.position))
        return at._replace(batch_index=total - left - 1)


class _Indexed(Source):
    def route(self, start: Progress, setting: Setting) -> Route:
        return PlannedRoute(self._plan(start, setting), start)

    def fetcher(
        self, dataset: Any, collate: Callable[[Any], object], *, batched: bool
    ) -> IndexFetcher:
        return IndexFetcher(dataset, collate, batched=batched)

    def _plan(self, start: Progress, setting: Setting) -> Plan:
        raise NotImplementedError


class OwnSampler(_Indexed):
    """One of our samplers. One that yields whole batches has a batch size of 1."""

    def __init__(self, sampler: Sampler[Any], batching: Batching) -> None:
        self.sampler = sampler
        self.pads = sampler._pad and not isinstance(sampler, TokenBatchSampler)
        self._batching = batching

    def describe(self, setting: Setting) -> dict[str, object]:
        return self.sampler._description()

    def adopt(
        self, saved: Mapping[str, Any], at: Progress, setting: Setting, amend: bool
    ) -> Progress:
        if amend and not at.position and not self.sampler._spans_epochs:
            saved = {**saved, **self.sampler._identity()}
        self.sampler._adopt({"seed": setting.seed, **saved}, at.position, OWNER)
        return self._batching.resumed(self._dealt(setting), at, setting)._replace(bookmarks=())

    def steps(self, setting: Setting) -> int:
        return setting.steps(self._batching.batches(self._dealt(setting), 0))

    def _dealt(self, setting: Setting) -> Sampler[Any]:
        if not setting.micro_batches:
            return self.sampler
        whole = copy.copy(self.sampler)
        whole._serve(0, 1)
        return whole

    def _plan(self, start: Progress, setting: Setting) -> Plan:
        yield from [IDLE] * start.copies.turn
        return (yield from in_steps(self._tasks(start, setting), start, setting))

    def _tasks(self, start: Progress, setting: Setting) -> Iterator[tuple[IndexTask, int]]:
        sampler = self._dealt(setting)
        size = self._batching.size
        total = sampler._size
        position = start.position
        key = "batch", setting.seed, setting.dealt.rank, start.epoch
        left = min(sampler._remaining(position), self._batching.batches(sampler, position) * size)
        while count := min(left, max(1, sampler._block_size // size) * size):
            left -= count
            for indices in sampler._batches(start.epoch, position, count, size):
                if setting.is_gathered and position + len(indices) * setting.world_size > total:
                    # The padding must come last in the ranks' batches together, not in each.
                    first = position + sampler._rank * len(indices)
                    indices = sampler._order(start.epoch, (first + np.arange(len(indices))) % total)
                task = IndexTask(indices, (*key, position), True)
                position = sampler._after(position, size)
                yield task, position


class ThirdPartySampler(_Indexed):
    """Any other sampler, or without `batching` a batch sampler. Its position is per rank."""

    third_party: ThirdParty

    def __init__(self, sampler: object, batching: Batching | None) -> None:
        self.third_party = ThirdParty(sampler)
        self._batching = batching

    def describe(self, setting: Setting) -> dict[str, object]:
        return describe(self.third_party, setting) | {"batched": self._batching is None}

    def adopt(
        self, saved: Mapping[str, Any], at: Progress, setting: Setting, amend: bool
    ) -> Progress:
        check_continues(saved, self.describe(setting), at)
        return at

    def _plan(self, now: Progress, setting: Setting) -> Plan:
        bookmark = now.bookmarks[0] if now.bookmarks else None
        # No rank in the key: a sampler that shards a shuffle needs the same one on all ranks.
        reading = Reading(self.third_party, ("sampler", setting.seed), now.epoch, bookmark)
        count, drop_last = self._batching or (1, False)
        yield from [IDLE] * now.copies.turn
        while True:
            items = reading.draw(count, list)
            check_distinct(self.third_party, reading.opening(), setting)
            if not items or (drop_last and len(items) < count):
                return now._replace(bookmarks=(reading.bookmark(),) * self.third_party.stateful)
            indices = items if self._batching else items[0]
            key = "batch", setting.seed, setting.rank, now.epoch, now.position
            position = now.position + (len(indices) if isinstance(indices, Sized) else 1)
            now = now.after(position)._replace(bookmarks=(reading.bookmark(),))
            yield IndexTask(indices, key, False), Delivery([], now)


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
    own = {**own, "own_state": saved.get("own_state") or own["own_state"]}
    check_same(saved, own if under_way else {"kind": own["kind"]}, OWNER)


def check_distinct(third_party: ThirdParty, opening: int | None, setting: Setting) -> None:
    """Refuse an iterable that begins with the same items on all ranks.

    The ranks compare through the process group's store, since one may use a loader by itself.
    """
    if opening is None or not setting.is_by_default or not has_other_ranks(setting):
        return
    store = cast(dist.ProcessGroup, dist.group.WORLD).get_group_store()
    number = store.add(f"netwright/openings/{setting.rank}", 1)
    keys = [f"netwright/opening/{number}/{rank}" for rank in range(setting.world_size)]
    store.set(keys[setting.rank], str(opening))
    deadline = time.monotonic() + 1  # the last rank to come compares in any case
    while not store.check(keys) and time.monotonic() < deadline:
        time.sleep(0.01)
    if store.check(keys) and len(set(store.multi_get(keys))) == 1:
        what = f"{type(third_party.source).__name__} begins with the same items on every rank"
        refuse_unsharded(what, setting.world_size, "Shard it by rank, or use nw.data.Shards.")
