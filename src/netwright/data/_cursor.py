"""Where a sampler or loader stands, and where its next pass starts.

A *pass* is one `iter(loader)`. One that stops early may be a `break`, or a *peek* such as
`next(iter(loader))`, and only the next call tells which. Another plain pass starts a new epoch, as
in torch. `set_epoch` and `epochs` go back to the *anchor*, the position before any such pass.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypedDict

States = dict[str, object]  # what a dataset keeps for itself, by path


class Bookmark(TypedDict, total=False):
    """Where a source stands that a position alone cannot continue."""

    stages: list[list[int]]  # of `Shards`
    marks: dict[str, list[int]]  # by lane: [shard, sample, byte]. The rest is of third parties.
    epoch: int
    items: int
    done: bool
    state: object  # its own, if it has one
    replay: bool  # set if that cannot continue it. For a replay:
    draws: list[list[int]]  # runs of equal draws: [items asked for, times]
    rngs: States  # as they were before the first draw
    kept: States  # the same of a sampler, and its counters
    hash: int  # of the items drawn
    digest: int  # what release 0.2 stored in its place, which samples large arrays
    checksum: int  # what release 0.1 stored, for samplers alone


class Copies(NamedTuple):
    """The state of each worker's copy of the dataset, and the worker whose batch comes next."""

    states: tuple[States | None, ...] = ()
    turn: int = 0


class Progress(NamedTuple):
    """What has been handed to the caller."""

    epoch: int = 0
    position: int = 0  # samples, in this epoch
    batches: int = 0  # in all epochs
    batch_index: int = -1
    ended: bool = False
    bookmarks: tuple[Bookmark | None, ...] = ()  # one, or for a stream one per worker
    turn: int = 0  # the worker whose copy of a stream gives the next batch
    copies: Copies = Copies()
    sources: Mapping[str, Any] = {}  # of `Packed`, which go on from epoch to epoch

    def after(
        self, position: int, bookmarks: tuple[Bookmark | None, ...] = (), turn: int = 0
    ) -> "Progress":
        """Return the progress one batch later."""
        batches = self.batches + 1
        return Progress(self.epoch, position, batches, self.batch_index + 1, False, bookmarks, turn)

    def start_of(self, epoch: int) -> "Progress":
        """Return the start of an epoch, with what carries over from here."""
        return Progress(epoch, batches=self.batches, copies=self.copies, sources=self.sources)

    def upcoming(self) -> "Progress":
        """Return the place to continue from, which after a whole pass is the next epoch."""
        if not self.ended:
            return self
        return self._replace(epoch=self.epoch + 1, position=0, ended=False)


class Cursor:
    """The progress that a sampler shares with the loader that draws from it."""

    def __init__(self) -> None:
        self.move_to(Progress())

    def move_to(self, progress: Progress) -> None:
        """Start the next pass at `progress`."""
        self.now = self.anchor = progress
        self.held: Progress | None = None
        self._passed = False

    def set_epoch(self, epoch: int) -> None:
        """Select an epoch. If the anchor lies in it, as after a restore, continue from there."""
        if self.held is not None and self.held.epoch == epoch:
            return
        start = self.anchor.upcoming()
        if start.epoch != epoch:
            start = self.now.start_of(epoch)
        self.move_to(start if start.position else start._replace(batch_index=-1))

    def epochs(self, epoch: int, stop: float) -> Iterator[int]:
        """Hold each epoch in turn, so that every pass in it starts at the same place."""
        while epoch < stop:
            self.held = None
            self.set_epoch(epoch)
            self.held = start = self.now
            try:
                yield epoch
            finally:
                undisturbed = self.held is start
                if undisturbed:
                    self.held = None
            # The body may have loaded a state, to roll back after a bad step.
            epoch = epoch + 1 if undisturbed else self.now.upcoming().epoch
            if undisturbed and not self.now.ended:
                self.set_epoch(epoch)

    def begin_pass(self) -> Progress:
        """Return where a new pass starts."""
        if self.held is not None:
            again = Progress(self.held.epoch, copies=self.now.copies)
            return again if self.now.ended else self.held
        if self.now.ended:
            self.now = self.now.upcoming()
        elif self._passed:
            self.now = self.now.start_of(self.now.epoch + 1)
        self._passed = True
        return self.now

    def record(self, progress: Progress) -> None:
        """Note what a pass has handed out. In a held epoch only the furthest pass counts."""
        if self.held is None:
            self.now = progress
        elif progress.epoch == self.held.epoch and not self.now.ended:
            self._passed = True
            if progress.ended or progress.position > self.now.position:
                self.now = self.anchor = progress

    def end_pass(self, progress: Progress, *, empty: bool) -> None:
        """Note that a pass ran to its end. An empty one may still have been a peek."""
        self.record(progress._replace(ended=True))
        if self.held is None and not empty:
            self.anchor = self.now
