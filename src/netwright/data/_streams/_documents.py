"""Read and tokenise windows. What a window gives does not depend on who reads it, or when.

A document is the bytes of its int64 ids, which are cheap to cut, join and send.
"""

import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from netwright.data._order import derive_keys, random_bits
from netwright.data._seeding import Seeder
from netwright.data._streams._corpus import Corpus, Place, Window
from netwright.data._streams._readers import FileReader, Mark, Reader
from netwright.errors import ArgumentError

TOKEN = 8  # bytes


class Tokenised(NamedTuple):
    documents: list[bytes]
    mark: Mark | None  # None if the unit has ended


class Round(NamedTuple):
    documents: list[bytes]
    next: Place


class Request(NamedTuple):
    source: str
    place: Place


class _Open(NamedTuple):
    reader: Reader
    seeder: Seeder | None  # has the RNGs of the user's `read`
    stop: int = 0


@dataclass
class Tokeniser:
    """Keeps open the units that it has read from, until their group ends."""

    _corpora: Mapping[str, Corpus]
    _tokenize: Callable[[Any], object]
    _longest: int | None
    _seeder: Seeder = field(default_factory=Seeder)
    _groups: dict[str, tuple[object, dict[int, _Open]]] = field(default_factory=dict)

    def run(self, request: Request, window: Window) -> Tokenised:
        source, place = request
        key = "tokens", *self._corpora[source].key, place.lap, *window.unit.span, window.unit.shard
        return self._seeder.call((*key, window.first), self._run, request, window)

    def _run(self, request: Request, window: Window) -> Tokenised:
        samples, mark = self._samples(request, window)
        try:
            documents = [*filter(None, (_as_bytes(self._tokenize(it)) for it in samples))]
            size = max(map(len, documents), default=0) // TOKEN
            if self._longest is not None and size > self._longest:
                raise ArgumentError(
                    f"A document has {size:,} tokens, but with split=False it must fit in a row "
                    f"of {self._longest:,}. Have tokenize shorten it, or drop it by giving no ids."
                )
        except Exception as error:
            name = self._corpora[request.source].name(window)
            error.add_note(f"Raised while tokenising {name} of source {request.source!r}.")
            raise
        return Tokenised(documents, mark)

    def _samples(self, request: Request, window: Window) -> tuple[list[object], Mark | None]:
        source, place = request
        corpus = self._corpora[source]
        if window.unit.is_range:
            return corpus.open(window, place.lap).take(0, window.stop), None
        group = place.lap, place.part, place.unit
        if source not in self._groups or self._groups[source][0] != group:
            self._groups[source] = group, {}
        units = self._groups[source][1]
        unit = units.pop(window.slot, None)
        if unit is None or unit.stop > window.first:
            reader = corpus.open(window, place.lap)
            unit = _Open(reader, None if isinstance(reader, FileReader) else Seeder())
            if unit.seeder is not None:
                key = "shard", *corpus.key, place.lap, window.unit.shard
                unit.seeder.call(key, unit.seeder.pause)
        if (seeder := unit.seeder) is None:
            samples = unit.reader.take(window.first, window.stop)
        else:
            samples = seeder.call(None, seeder.resume, unit.reader.take, window.first, window.stop)
        units[window.slot] = unit._replace(stop=window.stop)
        return samples, unit.reader.mark if len(samples) == window.stop - window.first else None


def _as_bytes(ids: Any) -> bytes:
    if ids is None:
        return b""
    try:
        if type(ids) is list:
            return struct.pack(f"{len(ids)}q", *ids)  # three times as fast as NumPy
        array = np.asarray(memoryview(ids) if isinstance(ids, bytes) else ids)
        if array.ndim == 1 and (array.dtype.kind in "iu" or not array.size):
            return array.astype(np.int64).tobytes()
    except (struct.error, ValueError, KeyError):
        pass
    raise ArgumentError(
        f"tokenize gave a {type(ids).__name__} that is not one document's ids: {ids!r:.80}. "
        "Return a flat list, array or tensor of integers, such as tokenizer(text)['input_ids']."
    )


def joined(corpus: Corpus, place: Place, windows: list[Window], parts: list[Tokenised]) -> Round:
    """Return the round that its tokenised windows make."""
    documents = [document for part in parts for document in part.documents]
    if corpus.shuffle:
        keys = derive_keys("round", *corpus.key, place.lap, place.part, place.unit, place.first)
        order = np.argsort(random_bits(keys, np.arange(len(documents))))
        documents = [documents[number] for number in order.tolist()]
    return Round(documents, corpus.after(place, windows, [part.mark for part in parts]))
