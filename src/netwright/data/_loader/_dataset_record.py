"""The `dataset` entry of a loader's state: the main process's copy, and each worker's.

It continues exactly on the same rank, with as many ranks and workers. Anywhere else only the order
of samples can continue, so the state is refused unless that is accepted.
"""

from typing import TypedDict

from netwright.data._checks import Count
from netwright.data._cursor import Copies, Progress, States
from netwright.data._dataset_state import DatasetState
from netwright.data._digest import digest
from netwright.data._loader._source import Setting
from netwright.errors import StateError


class Entry(TypedDict):
    topology: list[int]
    main: States
    workers: list[States | None]
    turn: Count


class DatasetRecord:
    """Saves and loads the entry, and keeps a peek from changing the main process's copy."""

    def __init__(self, state: DatasetState) -> None:
        self.state = state
        self.before_last: tuple[Progress, States] | None = None  # the batch handed out last
        self._loaded: tuple[tuple[int, int], States] | None = None
        self._pass: tuple[tuple[int, int], States] | None = None  # the last one's start
        self._after_peek: int | None = None

    def entry(self, main: States | None, at: Progress, setting: Setting) -> Entry | None:
        """Return what to store, or None if the dataset keeps nothing."""
        main = self.state.capture() if main is None else main
        workers, turn = copies_at(at, setting)
        if not main and not any(workers):
            return None
        return {"topology": _topology(setting), "main": main, "workers": [*workers], "turn": turn}

    def check_exact(self, entry: Entry | None, setting: Setting) -> None:
        """Refuse state that was used on another topology."""
        if entry is None or entry["topology"] == _topology(setting):
            return
        copies = [*filter(None, [entry["main"], *entry["workers"]])]
        if {*map(digest, copies)} != {digest(self.state.capture())}:
            paths = sorted({path for copy in copies for path in copy})
            place = "rank {} of {} with num_workers={}".format
            raise StateError(
                f"The state of {', '.join(paths[:3])} was saved on {place(*entry['topology'])}, "
                f"and cannot continue exactly on {place(*_topology(setting))}. Resume as it was "
                "saved, or pass exact=False: no sample is then lost or repeated, but what depends "
                "on this state will differ. The global random number generators have no such limit."
            )

    def load(self, entry: Entry | None, at: Progress, setting: Setting) -> Copies:
        """Restore the main process's copy, and return what the workers start from."""
        self._loaded = self._after_peek = self.before_last = None
        if entry is None:
            return Copies()
        same_rank = entry["topology"][:2] == [*setting.dealt]
        # One rank's RNGs would give every rank the same noise.
        self.state.restore(entry["main"], rngs=same_rank)
        if not same_rank:
            return Copies()
        self._loaded = (at.epoch, at.position), entry["main"]
        return Copies(tuple(entry["workers"]), entry["turn"])

    def begin_pass(self, start: Progress) -> None:
        """Put the copy where it belongs at `start`."""
        place = start.epoch, start.position
        is_repeated = self._pass is not None and self._pass[0] == place
        if self._pass and is_repeated and self._after_peek == digest(self.state.capture()):
            self.state.restore(self._pass[1])
        if self._loaded is not None and self._loaded[0] != place:
            self._loaded = None
        if self._loaded is not None and start.position:
            # The loop's body may have reseeded the dataset, as it did when this epoch began.
            self.state.restore(self._loaded[1], state_dicts=False)
        elif self.state.missing:
            self.state.forget_what_exists()
        self._pass = place, self.state.capture()
        self._after_peek = None

    def after_first_batch(self) -> None:
        if self._pass is not None and self._pass[1]:
            self._after_peek = digest(self.state.capture())

    def end_pass(self) -> None:
        self._after_peek = self.before_last = None


def copies_at(progress: Progress, setting: Setting) -> Copies:
    """Return the workers' copies of the dataset. Only persistent ones outlive an epoch."""
    if len(progress.copies.states) != setting.num_workers:
        return Copies()
    if progress.position:
        return progress.copies
    return Copies(progress.copies.states if setting.persistent_workers else ())


def _topology(setting: Setting) -> list[int]:
    """Return what the dataset's own state depends on, which with micro-batches is nothing."""
    return [*setting.dealt, 0 if setting.micro_batches else setting.num_workers]
