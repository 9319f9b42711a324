"""Fill rows from the sources' documents. There is one sequence of rows, whoever takes them.

Each source has a clock, which its tokens advance in inverse proportion to its weight, and the
next document comes from the source whose clock is behind. A state is a few numbers for each
source: its round, the first document not used up, and which of the next ones were taken early.
"""

import operator
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import xxhash

from netwright.data._streams._corpus import Place
from netwright.data._streams._documents import TOKEN, Request, Round
from netwright.errors import ArgumentError, StateError

Row = list[bytes]  # its pieces of documents
Supply = Callable[[Request], Round]

_LOOKAHEAD = 256  # documents among which one is chosen to fill a gap
_LEAD = 1000  # tokens that a source may be ahead, and yet go on with a document that was cut


class Pace(NamedTuple):
    """How far a source's clock goes on."""

    token: float
    document: float
    is_endless: bool


def fresh(lap: int) -> dict[str, Any]:
    """Return the part of a source's state that starts over with each finite epoch."""
    place = _stored(Place(lap))
    return {"place": place, "index": 0, "offset": 0, "taken": "0", "clock": 0.0, "check": None}


def grown(state: Mapping[str, Any], known: int) -> dict[str, Any]:
    """Return a source's state once it has more than `known` shards, which extend its lap."""
    place = place_of(state["place"])
    longer = _stored(place._replace(parts=(*place.parts, known)))
    return {**state, "place": longer, "passes": state["passes"] - place.is_past_lap}


class Feed:
    """One source's documents, from the first that is not used up."""

    def __init__(self, name: str, state: Mapping[str, Any], pace: Pace, supply: Supply) -> None:
        self.name = name
        self.clock: float = state["clock"]
        self.due = self.clock  # less the lead that it is allowed
        self.is_over = False
        self._supply = supply
        self._pace = pace
        self._per_byte = pace.token / TOKEN
        self.lead = _LEAD * pace.token if pace.is_endless else float("inf")
        self._bytes: int = state["tokens"] * TOKEN
        self._passes: int = state["passes"]
        self._offset: int = state["offset"] * TOKEN
        self._index: int = state["index"]
        self._next = place_of(state["place"])
        self._rounds: deque[tuple[dict[str, Any], int]] = deque()  # each with its size
        self._documents: list[bytes] = []  # those taken early are empty
        self._is_barren = False  # whether this lap has had no document
        self._reach = 0  # no document after this one was taken early
        taken = int(state["taken"], 16)
        self._look_ahead(taken.bit_length() + 1)
        self._check(state.get("check"))
        for number in range(taken.bit_length()):
            if taken >> number & 1:
                self._reach = self._index + number
                self._documents[self._reach] = b""
        self._settle(self._index < len(self._documents))
        self._advance(0, 0)

    def state(self) -> dict[str, Any]:
        ahead = self._documents[self._index : self._reach + 1]
        return {
            "place": self._rounds[0][0] if self._rounds else _stored(self._next),
            "index": self._index,
            "offset": self._offset // TOKEN,
            "taken": f"{sum(1 << number for number, left in enumerate(ahead) if not left):x}",
            "clock": self.clock,
            "tokens": self._bytes // TOKEN,
            "passes": self._passes,
            "check": self._hash(),
        }

    def cut(self, room: int) -> bytes:
        """Take as much of the next document as fits."""
        document = self._documents[self._index]
        stop = self._offset + room
        piece = document[self._offset : stop]
        if stop < len(document):
            self._offset = stop
            self._advance(len(piece), 0)
        else:
            self._offset = 0
            self._index += 1
            self._advance(len(piece), 1)
            if self._index <= self._reach or self._index >= self._rounds[0][1]:
                self._settle(True)
        return piece

    def whole(self, room: int, is_first: bool) -> bytes | None:
        """Take a whole document that fits: the next, unless another fills the row better."""
        self._look_ahead(_LOOKAHEAD)
        left = room - len(self._documents[self._index])
        if is_first or self._offset:
            return self.cut(room) if is_first else None
        sizes = [*map(len, self._documents[self._index : self._index + _LOOKAHEAD])]
        if left >= 0 and (left in sizes or left * len(sizes) >= sum(sizes)):
            return self.cut(room)
        best = max((size for size in sizes if size <= room), default=0)
        if not best:
            return None
        if best == sizes[0]:
            return self.cut(room)
        number = self._index + sizes.index(best)
        document = self._documents[number]
        self._documents[number] = b""
        self._reach = max(self._reach, number)
        self._advance(best, 1)
        return document

    def _advance(self, size: int, documents: int) -> None:
        self._bytes += size
        self.clock += size * self._per_byte + documents * self._pace.document
        self.due = self.clock - self.lead if self._offset else self.clock

    def _look_ahead(self, count: int) -> None:
        """Have `count` documents at hand, or all that are left of this lap."""
        while len(self._documents) < self._index + count and self._load():
            pass

    def _load(self) -> bool:
        if self._next.is_past_lap:
            return False
        documents, place = self._supply(Request(self.name, self._next))
        self._rounds.append((_stored(self._next), len(documents)))
        self._documents += documents
        self._is_barren &= not documents
        self._next = place
        return True

    def _settle(self, was_under_way: bool) -> None:
        """Go to the first document that is not used up, in the next lap if need be."""
        documents = self._documents
        while True:
            while self._index < len(documents) and not documents[self._index]:
                self._index += 1
            while self._rounds and self._index >= self._rounds[0][1]:
                size = self._rounds.popleft()[1]
                del documents[:size]
                self._index -= size
                self._reach -= size
            if documents:
                return
            if self._load():
                continue
            self._passes += was_under_way
            was_under_way = False
            if not self._pace.is_endless:
                self.is_over = True
                return
            if self._is_barren:
                raise ArgumentError(
                    f"Source {self.name!r} has no tokens, but its weight is above 0. Check its "
                    "files and what tokenize gives, or give it the weight 0."
                )
            self._next = Place(self._next.lap + 1)
            self._is_barren = True

    def _hash(self) -> str | None:
        ahead = self._documents[self._index : self._index + 1]
        return (
            xxhash.xxh32_hexdigest(ahead[0][: 512 * TOKEN]) + f"{len(ahead[0]):x}"
            if ahead
            else None
        )

    def _check(self, saved: str | None) -> None:
        if saved is not None and saved != self._hash():
            raise StateError(
                f"The next document of source {self.name!r} has other tokens than when the state "
                "was saved, so continuing would lose or repeat some. Use the same files and the "
                "same tokenize, and have it draw only from the global random number generators."
            )


def _stored(place: Place) -> dict[str, Any]:
    marks = [[*mark] for mark in place.marks]
    return place._asdict() | {"parts": [*place.parts], "ended": f"{place.ended:x}", "marks": marks}


def place_of(stored: Mapping[str, Any]) -> Place:
    marks = tuple(map(tuple, stored["marks"]))
    parts = tuple(stored["parts"])
    return Place(**stored)._replace(parts=parts, ended=int(stored["ended"], 16), marks=marks)


_DUE = operator.attrgetter("due")


class Packer:
    """Makes rows of `length` tokens from the feeds that have not ended."""

    def __init__(self, feeds: list[Feed], length: int, split: bool) -> None:
        self.feeds = feeds
        self._live = [feed for feed in feeds if not feed.is_over]
        self._size = length * TOKEN
        self._split = split

    def rows(self, count: int) -> list[Row]:
        """Return the next rows, which are fewer only at the end of the epoch."""
        rows: list[Row] = []
        while self._live and len(rows) < count:
            rows.append(self._row())
        return rows

    def _row(self) -> Row:
        row: Row = []
        room = self._size
        live = self._live
        while room and live:
            feed = live[0] if len(live) == 1 else min(live, key=_DUE)
            piece = feed.cut(room) if self._split else self._whole(feed, room)
            if piece is None:
                break
            row.append(piece)
            room -= len(piece)
            if feed.is_over or not self._split:
                live = self._live = [feed for feed in live if not feed.is_over]
        return row

    def _whole(self, behind: Feed, room: int) -> bytes | None:
        for feed in sorted(self._live, key=_DUE):
            if feed.clock - behind.clock > feed.lead * max(1, self._size / TOKEN / _LEAD):
                continue
            if piece := feed.whole(room, room == self._size):
                return piece
        return None
