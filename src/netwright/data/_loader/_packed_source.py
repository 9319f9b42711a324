"""`Packed` as a loader's source.

Ranks and their workers each tokenise a part of every round, and the ranks exchange the tokens.
Every rank then packs the same rows, and keeps its own. So the state is the same on all of them.
"""

import itertools
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import default_collate

from netwright._private.torch.loaders import pinned
from netwright.data._checks import check_same
from netwright.data._cursor import Progress
from netwright.data._dataset_state import DatasetState
from netwright.data._loader._runner import Watch, refuse_stop
from netwright.data._loader._source import OWNER, Fetcher, Reply, Route, Setting, Source
from netwright.data._streams._corpus import WIDTH, Corpus, Window
from netwright.data._streams._documents import Request, Round, Tokenised, Tokeniser, joined
from netwright.data._streams._packed import UNNAMED, Packed
from netwright.data._streams._packer import Packer, Row, fresh, grown
from netwright.data._streams._rows import spread, tensors, unbatched
from netwright.data._streams._shards import Shards
from netwright.errors import StateError
from netwright.parallel._internal import Group, share

Windows = dict[int, Window]  # by their numbers in a round
Task = tuple[Request, Windows]

_GROUPS: weakref.WeakKeyDictionary[object, Group] = weakref.WeakKeyDictionary()


@dataclass
class _PackedFetcher(Fetcher):
    """Tokenises windows. Batches are made in the main process."""

    corpora: Mapping[str, Corpus]

    @cached_property
    def _tokeniser(self) -> Tokeniser:
        dataset: Packed = self.setting.dataset
        return dataset._tokeniser(self.corpora)

    def fetch(self, task: Task) -> Reply:
        request, windows = task
        parts = {number: self._tokeniser.run(request, it) for number, it in windows.items()}
        return Reply((request, parts))


def _dealt(windows: Windows, count: int, turn: int) -> list[Windows]:
    """Deal windows so that, if there are enough units, each stays with one reader."""
    slots = sorted({window.slot for window in windows.values()})
    hands: list[Windows] = [{} for _ in range(count)]
    for place, (number, window) in enumerate(windows.items()):
        hand = slots.index(window.slot) if len(slots) >= count else place * count // len(windows)
        hands[(hand + turn) % count][number] = window
    return hands


class _Exchange:
    """Supplies rounds, and has the workers tokenise each source's next one meanwhile."""

    replies: Iterator[Reply]

    def __init__(self, corpora: Mapping[str, Corpus], setting: Setting) -> None:
        self._corpora = corpora
        self._setting = setting
        self._queues: list[deque[Task]] = [deque() for _ in range(setting.workers)]
        self._ordered: dict[Request, tuple[list[Window], int, dict[int, Tokenised]]] = {}
        self._failure: Exception | None = None
        # One rank may peek by itself, so outside a training loop the first batch needs no other.
        self.is_alone = setting.has_other_ranks and not setting.in_loop

    @property
    def _is_shared(self) -> bool:
        return self._setting.has_other_ranks and not self.is_alone

    def tasks(self) -> Iterator[Task | None]:
        return (queue.popleft() if queue else None for queue in itertools.cycle(self._queues))

    def supply(self, request: Request) -> Round:
        self._order(request)
        if self._is_shared:
            if dist.group.WORLD not in _GROUPS:
                _GROUPS[dist.group.WORLD] = Group()
            shares = _GROUPS[dist.group.WORLD].each(partial(self._own, request))
        else:
            shares = [self._own(request)]
        windows = self._ordered.pop(request)[0]
        found = {number: part for parts in shares for number, part in parts.items()}
        parts = [found[number] for number in range(len(windows))]
        round = joined(self._corpora[request.source], request.place, windows, parts)
        if self._setting.num_workers and not (self.is_alone or round.next.is_past_lap):
            self._order(Request(request.source, round.next))
            self._receive(lambda: not any(self._queues))  # torch sends a task for each reply
        return round

    def _order(self, request: Request) -> None:
        if request in self._ordered:
            return
        windows = self._corpora[request.source].windows(request.place)
        own = dict(enumerate(windows))
        turn = request.place.lap + request.place.unit // WIDTH
        if self._is_shared:
            own = _dealt(own, self._setting.world_size, turn)[dist.get_rank()]
        self._ordered[request] = windows, len(own), {}
        for queue, hand in zip(self._queues, _dealt(own, len(self._queues), turn), strict=True):
            if hand:
                queue.append((request, hand))

    def _own(self, request: Request) -> dict[int, Tokenised]:
        _, count, parts = self._ordered[request]
        self._receive(lambda: len(parts) == count)
        if self._failure is not None:
            raise self._failure
        return parts

    def _receive(self, is_enough: Callable[[], bool]) -> None:
        """Take replies. An error waits for the next exchange, where all ranks learn of it."""
        try:
            while self._failure is None and not is_enough():
                if (tokens := next(self.replies).batch) is not None:
                    self._ordered[tokens[0]][2].update(tokens[1])
        except Exception as error:
            self._failure = error


class _PackedRoute(Route):
    can_skip = False

    def __init__(self, corpora: Mapping[str, Corpus], start: Progress, setting: Setting) -> None:
        self._corpora = corpora
        self._setting = setting
        self._dataset: Packed = setting.dataset
        self._exchange = _Exchange(corpora, setting)
        self.tasks = self._exchange.tasks()
        self.fetcher = _PackedFetcher(setting, corpora)
        self.now = start
        self._states = self._dataset._states(start.sources, start.epoch)
        if not start.position and self._dataset._weights is None:
            self._states = {name: it | fresh(start.epoch) for name, it in self._states.items()}
        fixed = {"collate_fn": setting.collate_fn} if setting.micro_batches else {}
        self._watch = Watch(DatasetState(fixed), is_fatal=True)

    @cached_property
    def _packer(self) -> Packer:
        return self._dataset._packer(self._corpora, self._states, self._exchange.supply)

    def advance(self, replies: Iterator[Reply]) -> list[object] | None:
        self._exchange.replies = replies
        setting = self._setting
        size = setting.batch_size
        rank = setting.rank
        ranks = setting.world_size
        wanted = size * (setting.micro_batches or ranks)
        rows = self._packer.rows(wanted)
        del self._exchange.replies  # they hold the pass, whose workers end when it is dropped
        self._exchange.is_alone = False
        if setting.drop_last:
            del rows[len(rows) - len(rows) % (size if setting.micro_batches else wanted) :]
        if not rows:
            return None
        before = self.now.position
        self._states = self._states | {feed.name: feed.state() for feed in self._packer.feeds}
        self.now = self.now.after(before + len(rows))._replace(sources=self._states)
        self.step_size = -(-len(rows) // size)
        if setting.micro_batches or len(rows) == wanted:
            own = {n: rows[n * size : (n + 1) * size] for n in share(self.step_size, rank, ranks)}
        else:  # all ranks take the last step, whatever `pad` is
            rows = spread(rows, ranks, self._dataset._split)
            own = {rank: (rows + [[]] * (-len(rows) % ranks))[rank::ranks]}
        return [self._batch(part, before + number * size) for number, part in own.items()]

    def _batch(self, rows: list[Row], position: int) -> object:
        setting = self._setting
        batch: Any = tensors(rows, self._dataset._length, self._dataset._pad_id)
        if setting.collate_fn is not default_collate or not setting.is_batched:
            key = "batch", setting.seed, 0, self.now.epoch, position
            try:
                batch = self.fetcher.seeder.call(key, self._watch.run, self._collated, batch).batch
            except StopIteration as stop:
                refuse_stop(stop)
        return pinned(batch) if setting.pin_memory and torch.accelerator.is_available() else batch

    def _collated(self, batch: Any) -> Reply:
        return Reply(self._setting.collate(unbatched(batch)))


class PackedSource(Source):
    """Its state is each source's, in `Progress.sources`."""

    has_one_size = False

    def __init__(self, dataset: Packed, shuffle: bool) -> None:
        self._dataset = dataset
        self._shuffle = shuffle
        self._corpora = dataset._corpora(shuffle)
        self._saved_width: int | None = None

    def _under(self, setting: Setting) -> dict[str, Corpus]:
        """Return the sources, with the seed and the width of rounds that this loader has now."""
        width = self._saved_width or max(WIDTH, setting.micro_batches or setting.world_size)
        if any((it.seed, it.width) != (setting.seed, width) for it in self._corpora.values()):
            self._corpora = {
                name: replace(corpus, seed=setting.seed, width=width)
                for name, corpus in self._corpora.items()
            }
        return self._corpora

    def describe(self, setting: Setting) -> dict[str, object]:
        corpora = self._under(setting)
        width = corpora[self._dataset._first].width
        sources = {name: corpus.identity for name, corpus in corpora.items()}
        order = {"kind": "Packed", "shuffle": self._shuffle, "width": width, "sources": sources}
        return order | self._amendable()

    def _amendable(self) -> dict[str, object]:
        dataset = self._dataset
        return {"length": dataset._length, "split": dataset._split, "weights": dataset._weights}

    def adopt(
        self, saved: Mapping[str, Any], at: Progress, setting: Setting, amend: bool
    ) -> Progress:
        check_same(saved, {"kind": "Packed", "shuffle": self._shuffle}, OWNER)
        corpora = self._dataset._corpora(self._shuffle)
        renamed = {} if UNNAMED in corpora else {UNNAMED: self._dataset._first}
        sources = {renamed.get(name, name): it for name, it in saved["sources"].items()}
        states = {renamed.get(name, name): it for name, it in at.sources.items()}
        if lost := sources.keys() - corpora.keys():
            raise StateError(
                f"The state has read from source {min(lost)!r}, which this {OWNER} lacks. Put it "
                "back; to stop reading it, give it the weight 0 and name the loader in amend=."
            )
        theirs = {**saved, "sources": sorted(sources)}
        for key, value in (self._amendable() | {"sources": sorted(corpora)}).items():
            if theirs[key] == value:
                continue
            if not amend:
                raise StateError(
                    f"The state was saved with {key} {theirs[key]!r}, but this {OWNER} has "
                    f"{value!r}. To change that from here on, name the loader in amend=."
                )
            # Shares count from here.
            states = {name: state | {"clock": 0.0} for name, state in states.items()}
        for name, source in sources.items():
            known = corpora[name].adopt(source, f"source {name!r}", amend)
            if name in states and known < len(corpora[name].shards._shards):
                states[name] = grown(states[name], known)
        self._corpora = corpora
        self._saved_width = saved["width"]
        return at._replace(sources=states)

    def counter(self, setting: Setting) -> None:
        raise TypeError("A DataLoader of Packed rows has no len(), since nothing is counted.")

    def stateless(self) -> dict[str, object]:
        roots: dict[str, object] = {"tokenize": self._dataset._tokenize}
        for name, source in self._dataset._sources.items():
            roots |= (
                source._functions(f"{name}.read") if isinstance(source, Shards) else {name: source}
            )
        return roots

    def route(self, start: Progress, setting: Setting) -> Route:
        return _PackedRoute(self._under(setting), start, setting)
