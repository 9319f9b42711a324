"""A DataLoader that resumes at any batch, with the same samples and the same augmentation."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from multiprocessing.context import BaseContext
from typing import Any, TypeVar

import torch
from torch.utils.data import Dataset, IterableDataset

from netwright._private.accelerate import Prepared
from netwright.data._checks import valid_seed, whole_number
from netwright.data._cursor import Copies, Cursor, Progress, States
from netwright.data._dataset_state import DatasetState
from netwright.data._loader import _states
from netwright.data._loader._dataset_record import DatasetRecord, Topology
from netwright.data._loader._dispatch import (
    check_micro_batches,
    check_sharded,
    check_supported,
    default_sampler,
    index_source,
    ranks_of,
    state_of,
)
from netwright.data._loader._fetchers import Fetcher
from netwright.data._loader._iterable_source import Stream
from netwright.data._loader._packed_source import PackedSource
from netwright.data._loader._pass import Pass, Started, jobs
from netwright.data._loader._runner import Runner, Watch
from netwright.data._loader._sampler_sources import Batching, OwnSampler
from netwright.data._loader._shard_source import ShardSource
from netwright.data._loader._source import Setting, Source
from netwright.data._loader._third_party import own_generators
from netwright.data._loader._workers import Workers
from netwright.data._order import derive_keys
from netwright.data._samplers._sampler import (
    RandomSampler,
    Sampler,
    StreamSampler,
    process_group,
)
from netwright.data._streams._packed import Packed
from netwright.data._streams._shards import Shards, as_shards
from netwright.errors import ArgumentError
from netwright.parallel._internal import Step, settle_threads

T_co = TypeVar("T_co", covariant=True)


class DataLoader(torch.utils.data.DataLoader[T_co], Prepared):
    """Torch's DataLoader, with a state that continues it bit for bit from any batch.

    For each batch, torch's, NumPy's and Python's random number generators are seeded from
    the seed, epoch, position and rank. Your own RNG state is left as it was. The
    dataset's own `state_dict` and random number generators are part of the state.

    Args:
        dataset: A map-style or iterable dataset, `Shards` or `Packed`.
        batch_size: Samples per batch on this rank, or None for single samples.
        shuffle: Whether each epoch has a new random order. By default only `Shards` and `Packed`
            have.
        sampler: Gives the order instead. The loader shards only those of `nw.data`. An iterable
            dataset takes only a `StreamSampler`.
        batch_sampler: Gives whole batches of indices. The loader shards only `TokenBatchSampler`.
        num_workers: Worker processes. With 0, batches are made in this process.
        collate_fn: Merges a list of samples into a batch.
        pin_memory: Whether to copy batches into pinned memory.
        drop_last: Whether to leave out a last batch that is not full.
        timeout: Seconds to wait for a worker's batch, or 0 for no limit.
        worker_init_fn: Called in each new worker with its id.
        multiprocessing_context: How workers start, such as "fork" or "spawn".
        generator: Gives the seed when `seed` is None and the loader is not sharded.
        prefetch_factor: Batches that each worker makes ahead.
        persistent_workers: Whether workers stay from one epoch to the next.
        pin_memory_device: As in torch, which has deprecated it.
        in_order: Must be True: batches in order of arrival could not be repeated.
        seed: Picks the order and the augmentation, and must be the same on every rank. None
            draws it from torch's generator, or is 0 on several ranks and with `micro_batches`.
        rank: Which share of each epoch this loader reads. By default the process group's rank.
        world_size: How many ranks share each epoch. By default the process group's size; 1
            reads the whole dataset on every rank.
        pad: Repeat at most `world_size - 1` samples, so that all ranks get as many batches.
            With `False` each sample comes exactly once, as evaluation needs.
        micro_batches: Yield steps of this many batches over all ranks together, for
            `nw.accumulate`. The batches then depend on neither ranks nor workers, and no sample
            is repeated. `len`, `batches` and `batch_index` count steps.

    >>> first, second = (nw.DataLoader(range(6), 2, shuffle=True, seed=0) for _ in range(2))
    >>> next(iter(first))
    tensor([0, 3])
    >>> second.load_state_dict(first.state_dict())
    >>> list(second)
    [tensor([5, 4]), tensor([2, 1])]
    """

    def __init__(
        self,
        dataset: Dataset[T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[object] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: str | BaseContext | None = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        seed: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        pad: bool = True,
        micro_batches: int | None = None,
    ) -> None:
        has_order = sampler is not None or batch_sampler is not None
        check_supported(dataset, sampler, has_order, in_order)
        streams = isinstance(dataset, IterableDataset)
        counter = sampler if streams and isinstance(sampler, StreamSampler) else None
        shards = None if has_order else as_shards(dataset)
        is_our_stream = shards is not None or isinstance(dataset, Packed)
        # Lightning rebuilds a loader for `predict` from attributes named as its arguments.
        self.pad = pad
        self.micro_batches = micro_batches
        if micro_batches is not None:
            self.micro_batches = whole_number("micro_batches", micro_batches, 1)
            settle_threads()
        self._shards_itself = is_our_stream if streams else not has_order
        self._default_sampler: Sampler[int] | None = None
        if is_our_stream:
            self.shuffle = (
                isinstance(dataset, Shards | Packed) if shuffle is None else bool(shuffle)
            )
            shuffle = None
        elif not streams and not has_order:
            sampler = self._default_sampler = default_sampler(dataset, shuffle, pad)
            shuffle = None
        try:
            super().__init__(
                dataset,
                batch_size,
                shuffle,
                sampler if counter is None else None,
                batch_sampler,
                num_workers,
                collate_fn,
                pin_memory,
                drop_last,
                timeout,
                worker_init_fn,
                multiprocessing_context,
                generator,
                prefetch_factor=prefetch_factor,
                persistent_workers=persistent_workers,
                pin_memory_device=pin_memory_device,
            )
        except ValueError as error:
            raise ArgumentError(f"DataLoader: {error}") from None
        batching = Batching(self.batch_size or 1, self.drop_last)
        if shards is not None:
            self._use(ShardSource(shards, batching, self.shuffle, pad))
        elif isinstance(dataset, Packed):
            collator = Fetcher[None](dataset, self.collate_fn, batched=batch_size is not None)
            pins = pin_memory and torch.accelerator.is_available()
            self._use(PackedSource(dataset, batching, self.shuffle, collator, pins))
        else:
            self._use(Stream(self, counter) if streams else index_source(self))
        self._own_sampler = (
            self._source.sampler if isinstance(self._source, OwnSampler) else counter
        )
        self._plain_cursor = Cursor()
        self._was_prepared = False  # by Accelerate
        self._before_last: tuple[Progress, States] | None = None  # the batch handed out last
        self._is_unread = False
        self._last_step: Step[object] | None = None
        self._inexact: str | None = None  # why no resume could continue exactly, once known
        self._given = rank, world_size
        self._group = 0, 1
        self._seed = 0 if seed is None else valid_seed(seed)
        self._seed_is_drawn = seed is None and micro_batches is None
        self._refresh()
        if self._seed_is_drawn:
            self._seed = self._draw_seed()
        if isinstance(self._default_sampler, RandomSampler):
            self._default_sampler._seed = self._seed

    def __iter__(self) -> Pass:  # type: ignore[override]
        """Iterate over the next epoch, or after a resume over the rest of the current one."""
        return Pass(self)

    def __len__(self) -> int:
        """Return how many batches this rank gets in a whole epoch, also after a resume."""
        steps = self._source.steps(self._setting())
        return super().__len__() if steps is None else steps

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_idle_workers": [], "_last_step": None}

    @property
    def batch_index(self) -> int:
        """The current batch's index in its epoch, also after a resume; -1 before the first."""
        return self._cursor.now.batch_index

    def epochs(self, n: int) -> Iterator[int]:
        """Yield the numbers of the epochs that remain of `n`. Iterate the loader once in each.

        If you called `next(iter(loader))` beforehand, training still starts with that batch.
        """
        return self._cursor.epochs(self._undo_peeks(), whole_number("n", n))

    def batches(self, n: int) -> Iterator[Any]:
        """Yield the batches that remain of `n` in all, over as many epochs as that takes."""
        return self._batches(self._undo_peeks(), whole_number("n", n))

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch to iterate over next. After a resume in it, the position is kept."""
        self._select().set_epoch(whole_number("epoch", epoch))

    def consumed(self) -> dict[str, dict[str, int]]:
        """Return the `tokens` and whole `passes` that all ranks have had from each source.

        The loader must read `Packed` rows. A lone source has the name "source".
        """
        if not isinstance(self.dataset, Packed):
            raise ArgumentError(
                f"consumed() counts Packed rows, not {type(self.dataset).__name__}."
            )
        states = self.dataset._states(self._cursor.now.sources or {}, 0)
        return {
            name: {"tokens": it["tokens"], "passes": it["passes"]} for name, it in states.items()
        }

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch you received. Prefetched ones do not count."""
        if self._is_unread and self._before_last is not None:
            return self._state_at(*self._before_last)
        return self._state_at(self._cursor.now.upcoming())

    def load_state_dict(
        self, state: Mapping[str, Any], *, exact: bool = True, amend: bool = False
    ) -> None:
        """Continue from `state`. Its seed replaces this loader's.

        The number of workers, batch size and world size may differ, unless the order comes from a
        third-party sampler or stream.

        Args:
            state: What `state_dict` returned.
            exact: Whether to refuse a state whose samples continue, but not the dataset's own
                state or random number generators.
            amend: Whether to accept added shards and sources, other weights, other
                `micro_batches` and, between epochs, another sampler or dataset size.

        Raises:
            StateError: The state belongs to another dataset size, sampler, weights or shards.
        """
        progress = _states.progress_of(state)
        if state["order"].get("kind") == "ChainDataset" and isinstance(self._source, ShardSource):
            self._use(Stream(self, None))  # release 0.2 read a sum of `Shards` as any other stream
        setting = self._setting()._replace(seed=state["seed"])
        _states.check_fits(state, self._source, self.dataset, setting, exact, amend)
        if exact:
            self._dataset_record.check_exact(state.get("dataset"), self._place())
        progress = self._source.adopt(state["order"], progress, setting, amend)
        copies = self._dataset_record.load(state.get("dataset"), progress, self._place())
        self._seed = state["seed"]
        self._seed_is_drawn = False
        self._before_last = None
        while self._idle_workers and not self._source.has_one_size:
            self._idle_workers.pop().close()  # they have the shards in the order of before
        self._select().move_to(progress._replace(copies=copies))

    def _resume(
        self,
        state: Mapping[str, Any],
        *,
        ranks: list[Mapping[str, Any]] | None,
        amended: bool,
        exact: bool,
    ) -> None:
        """Continue a run. `ranks` has the state of each saved rank, if their number has changed."""
        if ranks is not None and self._source.third_party is None:
            state = self._source.merged(_states.least_advanced(ranks, exact))
        self.load_state_dict(state, exact=exact, amend=amended)

    @property
    def _drawn(self) -> int:
        """How many batches or steps have been handed out in all epochs."""
        return self._cursor.now.batches

    @contextmanager
    def _unread(self) -> Iterator[None]:
        """Have `state_dict` leave out the last batch, unless its pass has ended."""
        self._is_unread = True
        try:
            yield
        finally:
            self._is_unread = False

    @property
    def _state_is_per_rank(self) -> bool:
        """Whether the order's position is per rank, or rank 0's state serves any world size."""
        world_size = self._setting().world_size
        if isinstance(self._source, OwnSampler) and not self.micro_batches:
            world_size = self._source.sampler._world_size
        return self._source.third_party is not None or (self._group[1] > 1 and world_size == 1)

    @property
    def _cursor(self) -> Cursor:
        return self._plain_cursor if self._own_sampler is None else self._own_sampler._cursor

    def _select(self) -> Cursor:
        """Return the cursor in order to move it, overriding an epoch set on the source itself."""
        if self._source.third_party is not None:
            self._source.third_party.chosen_epoch()
        return self._plain_cursor if self._own_sampler is None else self._own_sampler._select()

    def _use(self, source: Source) -> None:
        self._source = source
        self._dataset_record = DatasetRecord(state_of(self, source))
        fixed = self._dataset_record.state.roots if self.micro_batches else {}
        self._fixed = DatasetState(source.stateless() | fixed)
        self._idle_workers: list[Workers] = []

    def _state_at(self, progress: Progress, main: States | None = None) -> dict[str, object]:
        state = _states.state_of(progress, self._source, self.dataset, self._setting())
        record = self._dataset_record
        main = record.state.capture() if main is None else main
        entry = record.entry(main, self._copies_at(progress), self._place())
        optional = {"dataset": entry, "inexact": self._inexact}
        return state | {name: value for name, value in optional.items() if value is not None}

    def _place(self) -> Topology:
        """Return what the dataset's own state depends on, which with micro-batches is nothing."""
        if self.micro_batches:
            return Topology(0, 1, 0)
        return Topology(*self._topology(), self.num_workers)

    def _undo_peeks(self) -> int:
        cursor = self._select()
        cursor.move_to(cursor.anchor.upcoming())
        return cursor.now.epoch

    def _batches(self, epoch: int, total: int) -> Iterator[object]:
        cursor = self._cursor
        if cursor.now.batches >= total:
            return
        for _ in cursor.epochs(epoch, float("inf")):
            for batch in self:
                yield batch
                if cursor.now.batches >= total:
                    return
            if not cursor.now.position:
                raise ArgumentError(
                    f"DataLoader.batches({total:,}) cannot go on: epoch {cursor.now.epoch} has no "
                    "batches. Check that the dataset is not empty, nor with drop_last smaller "
                    "than a batch."
                )

    def _before_batch(self) -> None:
        """Do nothing. `netwright check` replaces this, to look at the run between two steps."""

    def _start_pass(self) -> Started:
        setting = self._setting()._replace(
            in_loop=self._cursor.held is not None,
            is_by_default=self._given[1] is None,
            is_gathered=self._was_prepared and self._source.pads and not self.micro_batches,
        )
        third_party = self._source.third_party
        if self._given[1] != 1:
            check_sharded(self._source, setting.world_size)
        chosen = None if third_party is None else third_party.chosen_epoch()
        if chosen is not None and self._cursor.held is None:
            self.set_epoch(chosen)
        start = self._select().begin_pass()
        if not start.position:
            start = start._replace(batch_index=-1)
        start = start._replace(copies=self._copies_at(start))
        self._dataset_record.begin_pass(start)
        route = self._source.route(start, setting)
        tasks = jobs(route, start.copies, self.num_workers)
        if not (self.num_workers or self.pin_memory):
            return Started(start, setting, route, map(self._runner().__getitem__, tasks), None)
        # A pass borrows the persistent workers, so one that overlaps it starts its own.
        workers = self._idle_workers.pop() if self._idle_workers else Workers(self, self._runner())
        seed = derive_keys("workers", self._seed, start.epoch, setting.rank)[0]
        return Started(start, setting, route, workers.run(tasks, seed), workers)

    def _take_back(self, workers: Workers) -> None:
        if self.persistent_workers and not self._idle_workers:
            self._idle_workers.append(workers)
        else:
            workers.close()

    def _runner(self) -> Runner:
        batched = self.batch_sampler is not None
        fetcher = self._source.fetcher(self.dataset, self.collate_fn, batched=batched)
        watch = Watch(self._fixed, is_fatal=bool(self.micro_batches))
        return Runner(fetcher, self._dataset_record.state, watch, self._place().num_workers > 0)

    def _copies_at(self, progress: Progress) -> Copies:
        """Return the workers' copies of the dataset. Only persistent ones outlive an epoch."""
        if len(progress.copies.states) != self.num_workers:
            return Copies()
        if progress.position:
            return progress.copies
        return Copies(progress.copies.states if self.persistent_workers else ())

    def _setting(self) -> Setting:
        self._refresh()
        return Setting(self._seed, *self._topology(), self.num_workers, self.micro_batches)

    def _topology(self) -> tuple[int, int]:
        """Return the rank and the world size that this loader serves."""
        sampler = self._own_sampler
        if sampler is not None and not self._deals(sampler) and sampler._world_size > 1:
            return sampler._rank, sampler._world_size
        return ranks_of(*self._given, self._group)

    def _deals(self, sampler: Sampler[Any]) -> bool:
        """Say whether it is for this loader to give a sampler its rank."""
        return sampler is self._default_sampler or sampler._lacks_rank

    def _refresh(self) -> None:
        """Follow a process group that started after we were built, and a dataset that grew."""
        self._group = process_group() or self._group
        rank, world_size = self._topology()
        if isinstance(self._source, Stream):
            self._source.num_workers = self.num_workers
        if self.micro_batches:
            check_micro_batches(self._source, self.micro_batches, world_size)
        if self._own_sampler is not None and self._deals(self._own_sampler):
            self._own_sampler._serve(rank, world_size)
        sampler = self._default_sampler
        if world_size > 1 and self._seed_is_drawn and self._shards_itself:
            self._seed = 0
            if isinstance(sampler, RandomSampler):
                sampler._seed = 0
        if sampler is not None and not self._cursor.now.upcoming().position:
            sampler._size = len(self.dataset)  # type: ignore[arg-type]

    def _draw_seed(self) -> int:
        sampler = self._own_sampler
        is_sharded = self._shards_itself or (sampler is not None and sampler._world_size > 1)
        if is_sharded and self._topology()[1] > 1:
            return 0
        third_party = self._source.third_party
        generators = [self.generator] if self.generator is not None else []
        generators += own_generators(third_party.source) if third_party is not None else []
        return int(torch.randint(2**62, (), generator=next(iter(generators), None), device="cpu"))
