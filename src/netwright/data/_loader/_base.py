"""What a loader keeps from pass to pass: its source, cursor, ranks, seed and idle workers."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from netwright._private.accelerate import Prepared
from netwright.data._checks import whole_number
from netwright.data._cursor import Cursor
from netwright.data._dataset_state import DatasetState
from netwright.data._loader._dataset_record import DatasetRecord
from netwright.data._loader._dispatch import check_micro_batches
from netwright.data._loader._sampler_source import OwnSampler
from netwright.data._loader._source import Setting, Source
from netwright.data._loader._third_party import own_generator
from netwright.data._loader._third_party_sources import Stream
from netwright.data._loader._workers import Workers
from netwright.data._samplers._sampler import RandomSampler, Sampler, process_group
from netwright.errors import ArgumentError
from netwright.parallel._internal import Step

T_co = TypeVar("T_co", covariant=True)


class BaseLoader(DataLoader[T_co], Prepared):
    """The part of `nw.DataLoader` that a `Pass` works with."""

    micro_batches: int | None = None
    _given: tuple[int | None, int | None]  # the arguments `rank` and `world_size`
    _group = 0, 1  # the same of the process group, when there last was one
    _seed = 0
    _seed_is_drawn: bool
    _shards_itself: bool
    _default_sampler: Sampler[int] | None = None
    _plain_cursor: Cursor
    _was_prepared = False  # by Accelerate
    _is_unread = False
    _last_step: Step[object] | None = None
    _inexact: str | None = None  # why no resume could continue exactly, once known
    _on_turn: Callable[[], None] | None = None  # hears `epochs` or `batches` go round
    _has_loop = False  # one of these was called
    _restored: dict[str, Any] | None = None  # a resumed run's state, until it calls one again
    _has_peeked_ahead = False  # meanwhile, into the next epoch

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_idle_workers": [], "_last_step": None, "_on_turn": None}

    def _before_batch(self) -> None:
        """Do nothing. `netwright check` replaces this, to look at the run between two steps."""

    def _use(self, source: Source) -> None:
        roots = {"dataset": self.dataset, "collate_fn": self.collate_fn}
        is_replayed = isinstance(source, Stream) and not source.third_party.stateful
        if isinstance(self.dataset, IterableDataset) and not is_replayed:
            del roots["dataset"]  # shards keep no state, and a stream's own is in its bookmark
        self._source = source
        self._dataset_record = DatasetRecord(DatasetState(roots, rngs_only=is_replayed))
        self._fixed = DatasetState(source.stateless() | (roots if self.micro_batches else {}))
        self._idle_workers: list[Workers] = []

    @property
    def _cursor(self) -> Cursor:
        sampler = self._source.sampler
        return self._plain_cursor if sampler is None else sampler._cursor

    def _select(self) -> Cursor:
        """Return the cursor in order to move it, overriding an epoch set on the source itself."""
        source = self._source
        if source.third_party is not None:
            source.third_party.chosen_epoch()
        return self._plain_cursor if source.sampler is None else source.sampler._select()

    @property
    def _state_is_per_rank(self) -> bool:
        """Whether the order's position is per rank, or rank 0's state serves any world size."""
        world_size = self._setting().world_size
        if isinstance(self._source, OwnSampler) and not self.micro_batches:
            world_size = self._source.sampler._world_size
        return self._source.third_party is not None or (self._group[1] > 1 and world_size == 1)

    def _setting(self) -> Setting:
        """Follow a process group that started after we were built, and a dataset that grew."""
        rank, world_size = self._settle_ranks()
        if self.micro_batches:
            check_micro_batches(self._source, self.micro_batches, world_size)
        if world_size > 1 and self._seed_is_drawn and self._shards_itself:
            self._reseed(0)
        if self._default_sampler is not None and not self._cursor.now.upcoming().position:
            self._default_sampler._size = len(self.dataset)  # type: ignore[arg-type]
        batcher: Any = self.batch_sampler
        is_plain = type(batcher) is BatchSampler
        return Setting(
            self.dataset,
            self.collate_fn,
            batcher is not None,
            batcher.batch_size if is_plain else 1,
            is_plain and batcher.drop_last,
            self._seed,
            rank,
            world_size,
            self.num_workers,
            self.persistent_workers,
            self.pin_memory,
            self.micro_batches,
            in_loop=self._cursor.held is not None,
            is_by_default=self._given[1] is None,
            is_gathered=self._was_prepared and self._source.pads and not self.micro_batches,
        )

    def _settle_ranks(self) -> tuple[int, int]:
        """Return the rank and the world size, and give them to a sampler that has none."""
        self._group = process_group() or self._group
        sampler = self._source.sampler
        if sampler is None:
            return self._own_ranks()
        if sampler is self._default_sampler or sampler._lacks_rank:
            sampler._serve(*self._own_ranks())
        return (
            (sampler._rank, sampler._world_size) if sampler._world_size > 1 else self._own_ranks()
        )

    def _own_ranks(self) -> tuple[int, int]:
        """Return the arguments `rank` and `world_size`, or else the process group's."""
        rank, given = self._given
        world_size = self._group[1] if given is None else whole_number("world_size", given, 1)
        if rank is None:
            if world_size not in (1, self._group[1]):
                raise ArgumentError(
                    f"DataLoader got world_size={world_size} and no rank, and there is no process "
                    "group of that size to take it from. Pass rank as well."
                )
            rank = self._group[0] if world_size > 1 else 0
        return whole_number("rank", rank, 0, world_size - 1), world_size

    def _reseed(self, seed: int) -> None:
        self._seed = seed
        if isinstance(self._default_sampler, RandomSampler):
            self._default_sampler._seed = seed

    def _draw_seed(self) -> int:
        source = self._source
        is_sharded = source.sampler is not None and source.sampler._world_size > 1
        if is_sharded or (self._shards_itself and self._own_ranks()[1] > 1):
            return 0
        theirs = own_generator(source.third_party and source.third_party.source)
        return int(torch.randint(2**62, (), generator=self.generator or theirs, device="cpu"))
