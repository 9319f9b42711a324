"""Compare what runs of a script recorded, and find where they first part."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise, zip_longest
from typing import NamedTuple

from netwright.check._records import ABSENT, Fingerprints, Record, Trace, Variable, differing


class Difference(NamedTuple):
    step: int
    rank: int
    entry: str
    values: tuple[str, str]


class Lost(NamedTuple):
    """A variable outside the state that only a resume makes differ, at one step."""

    record: Record
    name: str
    unbroken: Variable
    resumed: Variable
    has_changed: bool  # in that step of the unbroken run


@dataclass
class Runs:
    """Two unbroken runs, and one that was killed and resumed, without its later starts."""

    first: Trace
    second: Trace
    resumed: Trace = field(default_factory=dict)
    restarts: dict[int, dict[int, Record]] = field(default_factory=dict)  # by step, then rank
    ranks: list[int] = field(default_factory=list)  # at each start, with --ranks

    @property
    def is_resized(self) -> bool:
        return len(set(self.ranks)) > 1

    def add(self, ranks: Trace, killed_after: int | None) -> None:
        for rank, records in ranks.items():
            self.resumed.setdefault(rank, []).extend(records[killed_after is not None :])
        if killed_after is not None:
            self.restarts[killed_after] = {r: records[0] for r, records in ranks.items() if records}

    def lost(self, rank: int) -> Iterator[Lost]:
        """Yield none if the ranks have changed, since the script's variables differ by rank."""
        resumed = [] if self.is_resized else self.resumed.get(rank, [])
        steps = zip(pairwise(self.first[rank]), self.second[rank][1:], resumed[1:], strict=False)
        for (before, x), y, z in steps:
            # What a script updates before its own save, it does not update again on a resume.
            is_repeated = not (x.follows_save and before.step in self.restarts)
            for name, variable in x.outside.items():
                other = z.outside.get(name, variable)
                if variable == y.outside.get(name) != other:
                    has_changed = is_repeated and variable != before.outside.get(name)
                    yield Lost(x, name, variable, other, has_changed)


def first_difference(a: Trace, b: Trace, *, partial: bool = False) -> Difference | None:
    """Compare the states after each step. A `partial` second run may have fewer steps so far."""
    found = (_first_of_rank(rank, a[rank], b.get(rank, []), partial) for rank in a)
    return min(filter(None, found), default=None)


def difference(step: int, rank: int, a: Fingerprints, b: Fingerprints) -> Difference | None:
    for name in differing(a, b):
        return Difference(step, rank, name, (a.get(name, ABSENT), b.get(name, ABSENT)))
    return None


def _first_of_rank(rank: int, a: list[Record], b: list[Record], partial: bool) -> Difference | None:
    for x, y in zip_longest(a[1:], b[1:]):
        if y is None and partial:
            break
        if x is None or y is None or (x.event, x.step) != (y.event, y.step):
            record = x or y
            step = record.step + (record.event == "end")
            return Difference(step, rank, "steps", (_where(x), _where(y)))
        if found := difference(x.step, rank, x.state, y.state):
            return found
    return None


def _where(record: Record | None) -> str:
    return "the end" if record is None or record.event == "end" else f"step {record.step}"
