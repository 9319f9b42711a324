"""The `dataset` entry of a loader's state: the main process's copy, and each worker's.

It continues exactly on the same rank, with as many ranks and workers. Anywhere else only the order
of samples can continue, so the state is refused unless that is accepted.
"""

from collections.abc import Mapping
from typing import NamedTuple, TypedDict

from netwright.data._cursor import Copies, Progress, States
from netwright.data._dataset_state import DatasetState
from netwright.data._digest import digest
from netwright.errors import StateError


class Topology(NamedTuple):
    rank: int
    world_size: int
    num_workers: int


class Entry(TypedDict):
    topology: list[int]
    main: States
    workers: list[States | None]
    turn: int


class DatasetRecord:
    """Saves and loads the entry, and keeps a peek from changing the main process's copy."""

    def __init__(self, state: DatasetState) -> None:
        self.state = state
        self._loaded: tuple[tuple[int, int], States] | None = None
        self._pass: tuple[tuple[int, int], States] | None = None  # the last one's start
        self._after_peek: int | None = None

    def entry(self, main: States, copies: Copies, topology: Topology) -> Entry | None:
        """Return what to store, or None if the dataset keeps nothing."""
        if not main and not any(copies.states):
            return None
        workers = list(copies.states)
        return {"topology": list(topology), "main": main, "workers": workers, "turn": copies.turn}

    def check_exact(self, entry: Entry | None, topology: Topology) -> None:
        """Refuse state that was used on another topology."""
        if entry is None or Topology(*entry["topology"]) == topology:
            return
        copies = [copy for copy in (entry["main"], *entry["workers"]) if copy]
        if {*map(digest, copies)} != {digest(self.state.capture())}:
            paths = sorted({path for copy in copies for path in copy})
            saved = Topology(*entry["topology"])
            raise StateError(
                f"The state of {', '.join(paths[:3])} was saved on {_describe(saved)}, and cannot "
                f"continue exactly on {_describe(topology)}. Resume as it was saved, or pass "
                "exact=False: no sample is then lost or repeated, but what depends on this state "
                "will differ. The global random number generators have no such limit."
            )

    def load(self, entry: Entry | None, at: Progress, topology: Topology) -> Copies:
        """Restore the main process's copy, and return what the workers start from."""
        self._loaded = self._after_peek = None
        if entry is None:
            return Copies()
        saved = Topology(*entry["topology"])
        same_rank = saved[:2] == topology[:2]
        # One rank's RNGs would give every rank the same noise.
        self.state.restore(entry["main"], rngs=same_rank)
        if same_rank:
            self._loaded = (at.epoch, at.position), entry["main"]
        return Copies(tuple(entry["workers"]), entry["turn"]) if saved == topology else Copies()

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
        self._after_peek = None


def check_entry(entry: object) -> None:
    """Refuse an entry that `DatasetRecord.entry` cannot have returned."""
    match entry:
        case None:
            return
        case {
            "topology": [int(), int(), int(count)],
            "main": Mapping(),
            "workers": list(workers),
            "turn": int(turn),
        } if len(workers) in (0, count) and 0 <= turn < max(1, count):
            if all(isinstance(copy, Mapping | None) for copy in workers):
                return
    raise StateError(
        "The dataset's part of the DataLoader's state is damaged. Load an earlier one."
    )


def _describe(topology: Topology) -> str:
    return f"rank {topology.rank} of {topology.world_size} with num_workers={topology.num_workers}"
