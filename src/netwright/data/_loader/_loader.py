"""A DataLoader that resumes at any batch, with the same samples and the same augmentation."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from multiprocessing.context import BaseContext
from typing import Any, TypeVar

import torch
from torch.utils.data import Dataset, IterableDataset

from netwright.data._checks import valid_seed, whole_number
from netwright.data._cursor import Cursor, Progress, States
from netwright.data._loader import _states
from netwright.data._loader._base import BaseLoader
from netwright.data._loader._dispatch import check_supported, default_sampler, index_source
from netwright.data._loader._packed_source import PackedSource
from netwright.data._loader._pass import Pass
from netwright.data._loader._shard_source import ShardSource
from netwright.data._loader._third_party_sources import Stream
from netwright.data._samplers._sampler import StreamSampler
from netwright.data._streams._packed import Packed
from netwright.data._streams._shards import Shards, as_shards
from netwright.errors import ArgumentError
from netwright.parallel._internal import settle_threads

T_co = TypeVar("T_co", covariant=True)


class DataLoader(BaseLoader[T_co]):
    """Torch's DataLoader, with a state that continues it bit for bit from any batch.

    For each batch, torch's, NumPy's and Python's random number generators are seeded from
    the seed, epoch, position and rank. Your own RNG state is left as it was. The
    dataset's own `state_dict` and random number generators are part of the state. A
    `StopIteration` from your code becomes a `RuntimeError`, where torch would end the epoch.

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
        in_order: Must be True, since batches in order of arrival could not be repeated.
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
        if micro_batches is not None:
            self.micro_batches = whole_number("micro_batches", micro_batches, 1)
            settle_threads()
        self._shards_itself = is_our_stream if streams else not has_order
        if is_our_stream:
            self.shuffle = (
                isinstance(dataset, Shards | Packed) if shuffle is None else bool(shuffle)
            )
        elif self._shards_itself:
            sampler = self._default_sampler = default_sampler(dataset, shuffle, pad)
        try:
            super().__init__(
                dataset,
                batch_size,
                None if self._shards_itself else shuffle,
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
        if shards is not None:
            self._use(ShardSource(shards, self.shuffle, pad))
        elif isinstance(dataset, Packed):
            self._use(PackedSource(dataset, self.shuffle))
        else:
            self._use(Stream(dataset, counter) if streams else index_source(self))
        self._plain_cursor = Cursor()
        self._given = rank, world_size
        self._seed_is_drawn = seed is None and micro_batches is None
        self._reseed(0 if seed is None else valid_seed(seed))
        self._setting()  # refuses bad ranks
        if self._seed_is_drawn:
            self._reseed(self._draw_seed())

    def __iter__(self) -> Pass:  # type: ignore[override]
        """Iterate over the next epoch, or after a resume over the rest of the current one."""
        return Pass(self)

    def __len__(self) -> int:
        """Return how many batches this rank gets in a whole epoch, also after a resume."""
        setting = self._setting()
        counter = self._source.counter(setting)
        return super().__len__() if counter is None else setting.steps(counter)

    @property
    def batch_index(self) -> int:
        """The current batch's index in its epoch, also after a resume; -1 before the first."""
        return self._cursor.now.batch_index

    def epochs(self, n: int) -> Iterator[int]:
        """Yield the numbers of the epochs that remain of `n`. Iterate the loader once in each.

        If you called `next(iter(loader))` beforehand, training still starts with that batch.
        """
        return self._epochs(self._undo_peeks(), whole_number("n", n))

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
        states = self.dataset._states(self._cursor.now.sources, 0)
        return {
            name: {"tokens": it["tokens"], "passes": it["passes"]} for name, it in states.items()
        }

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch you received. Prefetched ones do not count."""
        if self._is_unread and (before := self._dataset_record.before_last):
            return self._state_at(*before)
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
            self._use(Stream(self.dataset))  # release 0.2 read a sum of `Shards` as any stream
        setting = self._setting()._replace(seed=state["seed"])
        _states.check_fits(state, self._source, setting, exact, amend)
        entry = state.get("dataset")
        if exact:
            self._dataset_record.check_exact(entry, setting)
        progress = self._source.adopt(state["order"], progress, setting, amend)
        copies = self._dataset_record.load(entry, progress, setting)
        self._seed = setting.seed
        self._seed_is_drawn = False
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
            state = _states.merged(ranks, exact)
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

    def _state_at(self, progress: Progress, main: States | None = None) -> dict[str, object]:
        setting = self._setting()
        optional = {
            "micro_batches": self.micro_batches,
            "sources": progress.sources,
            "dataset": self._dataset_record.entry(main, progress, setting),
            "inexact": self._inexact,
        }
        state = _states.state_of(progress, self._source, setting)
        return state | {name: value for name, value in optional.items() if value}

    def _await_loop(self) -> None:
        """Take any pass for a peek until the script calls `epochs` or `batches`, as it did."""
        self._restored = copy.deepcopy(self.state_dict())
        self._has_loop = True

    def _undo_peeks(self) -> int:
        if self._restored is not None and self._has_peeked_ahead:
            self.load_state_dict(self._restored, exact=False)
        self._restored = None
        self._has_peeked_ahead = False
        self._has_loop = True
        cursor = self._select()
        cursor.move_to(cursor.anchor.upcoming())
        return cursor.now.epoch

    def _epochs(self, first: int, stop: int) -> Iterator[int]:
        for epoch in self._cursor.epochs(first, stop):
            yield epoch
            if self._on_turn is not None:
                self._on_turn()

    def _batches(self, epoch: int, total: int) -> Iterator[object]:
        cursor = self._cursor
        if cursor.now.batches >= total:
            return
        for _ in cursor.epochs(epoch, math.inf):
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
