"""An iterable dataset as a loader's source. It resumes on the same ranks and workers only."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader

from netwright.data._cursor import Bookmark, Progress
from netwright.data._loader._fetchers import Reply, StreamFetcher, StreamTask
from netwright.data._loader._sampler_sources import (
    Batching,
    check_continues,
    check_distinct,
    describe,
)
from netwright.data._loader._source import Delivery, Route, Setting, Source
from netwright.data._loader._third_party import ThirdParty, has_exact_state
from netwright.data._order import MAX_SIZE, Key
from netwright.data._samplers._sampler import StreamSampler


class Stream(Source):
    """An iterable dataset, of which each worker on each rank reads its own copy."""

    third_party: ThirdParty

    def __init__(self, loader: DataLoader[Any], counter: StreamSampler | None) -> None:
        self.counter = counter
        self.batch_size: int = loader.batch_size or 1
        self.drop_last: bool = loader.drop_last
        self.num_workers: int = loader.num_workers
        self.copies_survive: bool = loader.persistent_workers or not loader.num_workers
        stateful = has_exact_state(loader.dataset)
        # A stream that carries on over counted epochs must stay in the order it started in.
        self.third_party = ThirdParty(
            loader.dataset, selects_epochs=counter is None or not stateful
        )

    @property
    def workers(self) -> int:
        return max(1, self.num_workers)

    def describe(self, setting: Setting) -> dict[str, object]:
        epoch_size = None if self.counter is None else len(self.counter)
        ours = {"num_workers": self.num_workers, "epoch_size": epoch_size}
        return describe(self.third_party, setting) | ours

    def adopt(
        self, saved: Mapping[str, Any], at: Progress, setting: Setting, amend: bool
    ) -> Progress:
        own = self.describe(setting)
        if {saved.get("num_workers"), own["num_workers"]} == {0, 1}:
            del own["num_workers"]  # either way there is one copy of the stream
        check_continues(saved, own, at)
        return at

    def steps(self, setting: Setting) -> int | None:
        if self.counter is None:
            return None
        return Batching(self.batch_size, self.drop_last).batches(self.counter, 0)

    def route(self, start: Progress, setting: Setting) -> Route:
        self.third_party.set_epoch(start.epoch)
        return _StreamRoute(self, start, setting)

    def fetcher(
        self, dataset: object, collate: Callable[[Any], object], *, batched: bool
    ) -> StreamFetcher:
        return StreamFetcher(self.third_party, collate, batched=batched, drop_last=self.drop_last)


class _StreamRoute(Route):
    """Torch gives task `n` to worker `n % workers`, so the numbers address the workers."""

    def __init__(self, stream: Stream, start: Progress, setting: Setting) -> None:
        self._stream = stream
        self._setting = setting
        self._now = start
        self._bookmarks: list[Bookmark | None] = (
            list(start.bookmarks) if any(start.bookmarks) else [None] * stream.workers
        )
        self._running = set(range(stream.workers))
        self._unanswered: dict[int, int] = {}  # items asked for, by task
        self.tasks = self._tasks(start, ("stream", setting.seed, setting.rank))

    def _tasks(self, start: Progress, key: Key) -> Iterator[StreamTask]:
        stream = self._stream
        turn = start.turn
        limit = MAX_SIZE if stream.counter is None else len(stream.counter)
        smallest = stream.batch_size if stream.drop_last else 1
        for number in itertools.count():
            left = limit - self._now.position - sum(self._unanswered.values())
            if not self._running or (left < smallest and not self._unanswered):
                return
            opening = None
            if number < stream.workers:
                opening = (*key, number), start.epoch, self._bookmarks[number]
            count = 0
            # A stream may give less than it was asked for, so the size of an epoch's last batch
            # is known only once the others are in. Until then the workers get empty tasks.
            size_is_known = left >= stream.batch_size or not self._unanswered
            if number % stream.workers == turn and size_is_known:
                count = self._unanswered[number] = min(stream.batch_size, left)
                turn = (turn + 1) % stream.workers
            yield StreamTask(count, opening)

    def advance(self, replies: Iterator[Reply]) -> Delivery | None:
        for reply in replies:
            if self._receive(reply):
                return Delivery([reply.batch], self._now)
        self.end = self._end()
        return None

    def _receive(self, reply: Reply) -> bool:
        """Note a reply, and say whether it has a batch."""
        self._unanswered = {task: n for task, n in self._unanswered.items() if task > reply.number}
        if reply.bookmark is None:
            return False
        worker = reply.number % self._stream.workers
        self._bookmarks[worker] = reply.bookmark
        if not worker:
            check_distinct(self._stream.third_party, reply.opening, self._setting)
        if reply.bookmark["done"]:
            self._running.discard(worker)
        if reply.items:
            self._now = self._now.after(self._now.position + reply.items)._replace(
                bookmarks=tuple(self._bookmarks), turn=(worker + 1) % self._stream.workers
            )
        return reply.items > 0

    def _end(self) -> Progress:
        """Keep the bookmarks that bear on the next epoch."""
        stream = self._stream
        if not stream.third_party.stateful:
            return self._now._replace(bookmarks=(), turn=0)
        # As in PyTorch, new workers start from fresh copies of a stream that ran to its end.
        kept = tuple(
            None if bookmark and bookmark["done"] and not stream.copies_survive else bookmark
            for bookmark in self._bookmarks
        )
        return self._now._replace(bookmarks=kept, turn=self._now.turn if self._running else 0)
