"""`Packed` as a loader's source.

Ranks and their workers each tokenise a part of every round, and the ranks exchange the tokens.
Every rank then packs the same rows, and keeps its own. So the state is the same on all of them.
"""

import itertools
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.utils.data import default_collate

from netwright._private.torch import pinned
from netwright.data._checks import check_same
from netwright.data._cursor import Progress
from netwright.data._dataset_state import DatasetState
from netwright.data._loader._fetchers import Fetcher, Reply
from netwright.data._loader._runner import Watch, refuse_stop
from netwright.data._loader._sampler_sources import Batching
from netwright.data._loader._source import OWNER, Delivery, Route, Setting, Source, has_other_ranks
from netwright.data._streams import _listing
from netwright.data._streams._corpus import WIDTH, Corpus, Window
from netwright.data._streams._documents import Request, Round, Tokenised, Tokeniser, joined
from netwright.data._streams._packed import UNNAMED, Packed
from netwright.data._streams._packer import Packer, Row, fresh, grown
from netwright.data._streams._rows import spread, tensors, unbatched
from netwright.data._streams._shards import Shards
from netwright.errors import StateError
from netwright.parallel._internal import Group, share, world_size

Windows = dict[int, Window]  # by their numbers in a round
Task = tuple[Request, Windows]

_GROUPS: weakref.WeakKeyDictionary[object, Group] = weakref.WeakKeyDictionary()


class PackedFetcher(Fetcher[Task]):
    """Tokenises windows. Batches are made in the main process."""

    make_tokeniser: Callable[[], Tokeniser]

    @cached_property
    def _tokeniser(self) -> Tokeniser:
        return self.make_tokeniser()

    def fetch(self, task: Task) -> Reply:
        request, windows = task
        parts = {number: self._tokeniser.run(request, it) for number, it in windows.items()}
        return Reply(tokens=(request, parts))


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
        self._queues: list[deque[Task]] = [deque() for _ in range(max(1, setting.num_workers))]
        self._ordered: dict[Request, tuple[list[Window], int, dict[int, Tokenised]]] = {}
        self._failure: Exception | None = None
        self._can_share = has_other_ranks(setting)
        # One rank may peek by itself, so outside a training loop the first batch needs no other.
        self.is_alone = self._can_share and not setting.in_loop

    def tasks(self) -> Iterator[Task | None]:
        return (queue.popleft() if queue else None for queue in itertools.cycle(self._queues))

    def supply(self, request: Request) -> Round:
        self._order(request)
        if self._can_share and not self.is_alone:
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
        if self._can_share and not self.is_alone:
            own = _dealt(own, world_size(), turn)[dist.get_rank()]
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
                if (tokens := next(self.replies).tokens) is not None:
                    self._ordered[tokens[0]][2].update(tokens[1])
        except Exception as error:
            self._failure = error


class _PackedRoute(Route):
    can_skip = False

    def __init__(self, source: "PackedSource", start: Progress, setting: Setting) -> None:
        self._source = source
        self._setting = setting
        self.end = start
        self._exchange = _Exchange(source.corpora(setting), setting)
        self.tasks = self._exchange.tasks()
        self._states = source.dataset._states(start.sources or {}, start.epoch)
        if not start.position and source.dataset._weights is None:
            self._states = {name: it | fresh(start.epoch) for name, it in self._states.items()}
        fixed = {"collate_fn": source.collator._collate} if setting.micro_batches else {}
        self._watch = Watch(DatasetState(fixed), is_fatal=True)

    @cached_property
    def _packer(self) -> Packer:
        corpora = self._source.corpora(self._setting)
        return self._source.dataset._packer(corpora, self._states, self._exchange.supply)

    def advance(self, replies: Iterator[Reply]) -> Delivery | None:
        self._exchange.replies = replies
        size, drop_last = self._source.batching
        rank = self._setting.rank
        ranks = self._setting.world_size
        micro_batches = self._setting.micro_batches
        wanted = size * (micro_batches or ranks)
        rows = self._packer.rows(wanted)
        self._exchange.is_alone = False
        if drop_last:
            del rows[len(rows) - len(rows) % (size if micro_batches else wanted) :]
        if not rows:
            return None
        before = self.end.position
        self._states = self._states | {feed.name: feed.state() for feed in self._packer.feeds}
        self.end = self.end.after(before + len(rows))._replace(sources=self._states)
        count = -(-len(rows) // size)
        if micro_batches:
            own = {n: rows[n * size : (n + 1) * size] for n in share(count, rank, ranks)}
        elif len(rows) == wanted:
            own = {rank: rows[rank * size : (rank + 1) * size]}
        else:  # all ranks take the last step, whatever `pad` is
            rows = spread(rows, ranks, self._source.dataset._split)
            own = {rank: (rows + [[]] * (-len(rows) % ranks))[rank::ranks]}
        batches = [self._batch(part, before + number * size) for number, part in own.items()]
        return Delivery(batches, self.end, count)

    def _batch(self, rows: list[Row], position: int) -> object:
        dataset = self._source.dataset
        collator = self._source.collator
        batch: Any = tensors(rows, dataset._length, dataset._pad_id)
        if collator._collate is not default_collate or not collator._batched:
            key = "batch", self._setting.seed, 0, self.end.epoch, position
            try:
                batch = collator.seeder.call(key, self._watch.run, self._collated, batch).batch
            except StopIteration as stop:
                refuse_stop(stop)
        return pinned(batch) if self._source.pin else batch

    def _collated(self, batch: Any) -> Reply:
        return Reply(self._source.collator.collate(unbatched(batch)))


class _Saved(NamedTuple):
    """What a source keeps of how it was when it joined the run."""

    arrangement: _listing.Arrangement
    buffer: int
    name: str  # which seeds its order


class _Built(NamedTuple):
    seed: int
    width: int
    corpora: dict[str, Corpus]
    identities: dict[str, dict[str, Any]]


class PackedSource(Source):
    """Its state is each source's, in `Progress.sources`."""

    has_one_size = False

    def __init__(
        self, dataset: Packed, batching: Batching, shuffle: bool, collator: Fetcher[Any], pin: bool
    ) -> None:
        self.dataset = dataset
        self.batching = batching
        self.collator = collator
        self.pin = pin
        self._shuffle = shuffle
        self._saved: dict[str, _Saved] = {}
        self._width: int | None = None
        self._built: _Built | None = None

    def corpora(self, setting: Setting) -> dict[str, Corpus]:
        return self._build(setting).corpora

    def describe(self, setting: Setting) -> dict[str, object]:
        built = self._build(setting)
        order = {"kind": "Packed", "shuffle": self._shuffle, "width": built.width}
        return order | {"sources": built.identities} | self._amendable()

    def _build(self, setting: Setting) -> _Built:
        width = self._width or max(WIDTH, setting.micro_batches or setting.world_size)
        if self._built is not None and self._built[:2] == (setting.seed, width):
            return self._built
        built = _Built(setting.seed, width, {}, {})
        for name in self.dataset._sources:
            saved = self._saved.get(name)
            key = setting.seed, saved.name if saved else name
            corpus = built.corpora[name] = self.dataset._corpus(name, width, key, self._shuffle)
            if saved:
                corpus.shards = corpus.shards._selected(saved.arrangement.numbers)
                corpus.shards._buffer = saved.buffer
            entry = corpus.identity() | {"buffer": corpus.shards._buffer, "name": key[1]}
            count = len(corpus.shards._shards) * len(self.dataset._sources)
            is_moved = saved and saved.arrangement.is_moved
            if "shards" in entry and (is_moved or count <= _listing.MOST_NAMES):
                entry["names"] = "".join(_listing.short_names(corpus.shards))
            built.identities[name] = entry
        self._built = built
        return built

    def _amendable(self) -> dict[str, object]:
        dataset = self.dataset
        return {"length": dataset._length, "split": dataset._split, "weights": dataset._weights}

    def adopt(
        self, saved: Mapping[str, Any], at: Progress, setting: Setting, amend: bool
    ) -> Progress:
        check_same(saved, {"kind": "Packed", "shuffle": self._shuffle}, OWNER)
        names = self.dataset._sources
        renamed = {} if UNNAMED in names else {UNNAMED: self.dataset._first}
        sources = {renamed.get(name, name): it for name, it in saved["sources"].items()}
        states = {renamed.get(name, name): it for name, it in (at.sources or {}).items()}
        if lost := sources.keys() - names.keys():
            raise StateError(
                f"The state has read from source {min(lost)!r}, which this {OWNER} lacks. Put it "
                "back; to stop reading it, give it the weight 0 and name the loader in amend=."
            )
        own = self._amendable() | {"sources": sorted(names)}
        theirs = {key: saved[key] for key in own} | {"sources": sorted(sources)}
        for key in own:
            if theirs[key] != own[key] and not amend:
                raise StateError(
                    f"The state was saved with {key} {theirs[key]!r}, but this {OWNER} has "
                    f"{own[key]!r}. To change that from here on, name the loader in amend=."
                )
        fitted = {}
        for name, source in sources.items():
            corpus = self.dataset._corpus(name, WIDTH, (), False)
            arrangement = corpus.fit(source, f"source {name!r}", amend)
            fitted[name] = _Saved(arrangement, source["buffer"], source["name"])
            if name in states and arrangement.known < len(arrangement.numbers):
                states[name] = grown(states[name], arrangement.known)
        if theirs != own:  # shares count from here
            states = {name: state | {"clock": 0.0} for name, state in states.items()}
        self._saved = fitted
        self._width = saved["width"]
        self._built = None
        return at._replace(sources=states or None)

    def size(self, dataset: object) -> None:
        return None

    def steps(self, setting: Setting) -> int:
        raise TypeError("A DataLoader of Packed rows has no len(), since nothing is counted.")

    def stateless(self) -> dict[str, object]:
        roots: dict[str, object] = {"tokenize": self.dataset._tokenize}
        for name, source in self.dataset._sources.items():
            roots |= (
                source._functions(f"{name}.read") if isinstance(source, Shards) else {name: source}
            )
        return roots

    def route(self, start: Progress, setting: Setting) -> Route:
        return _PackedRoute(self, start, setting)

    def fetcher(
        self, dataset: object, collate: Callable[[Any], object], *, batched: bool
    ) -> PackedFetcher:
        fetcher = PackedFetcher(dataset, collate, batched=batched)
        assert self._built is not None  # by the route
        fetcher.make_tokeniser = partial(self.dataset._tokeniser, self._built.corpora)
        return fetcher
