"""An archive's entries, wherever their bytes are: in its own file, or in those that it depends on.

Opening checks every header down to the file that stands alone, so a base that is missing, is
another file of that name, or leads back to the start is refused before any data is read.
"""

import json
import math
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple, Self

import numpy as np
import xxhash

from netwright._io.files import EmptyFileError
from netwright._io.storage import is_url
from netwright.archive._container import DamageError, Entry
from netwright.archive._dtypes import BITS_OF_CODE
from netwright.archive._link import Link, as_rows, content_id
from netwright.archive._memory import is_shape
from netwright.errors import MissingFileError

LONGEST = 1000  # files in a chain
_WINDOW = 8 << 20


class Source(NamedTuple):
    """An entry is number `index` of `link`, with the rows of the `patched` written over it."""

    link: Link
    index: int  # type: ignore[assignment]
    patched: list[Link]  # from the oldest


class Chain:
    """An open archive.

    Args:
        path: Its own file.
        opener: Returns the link at a path. A writer passes one that remembers headers.

    Attributes:
        links: Its own file, that one's base, and so on.
        entries: The entries of the whole archive, in the order that its table numbers them.
        table: The node table, or None for a plain safetensors file.
    """

    def __init__(self, path: str, opener: Callable[[str], Link] = Link) -> None:
        self.path, self.links = path, [own := opener(path)]
        self.damaged = own.damaged
        self.table: str | bytes | bytearray | None = own.metadata.get("netwright.table")
        self.entries = [own.entries[index] for index in own.whole.values()]
        self._sources: list[Source] | None = None
        try:
            if own.version is not None and self.table is None:
                if not own.entries:
                    raise own.damaged("it has no node table")
                self.table = own.read_bytes(len(own.entries) - 1)
            if own.base is not None:
                self._follow(opener)
                self._read_manifest()
                self._sources = self._find_sources()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for link in self.links:
            link.file.close()

    def source(self, index: int) -> Source:
        return Source(self.links[0], index, []) if self._sources is None else self._sources[index]

    def read(self, targets: Mapping[int, memoryview], *, verify: bool) -> None:
        """Fill a buffer for each of some entries, reading no byte of another."""
        # A store's object can be replaced between two requests, and only checksums would tell.
        verify = verify or (self._sources is not None and is_url(self.path))
        for link, own in self._by_link(targets).items():
            link.read(own, verify=verify)
        self._patch(targets)

    def map(self, indices: Collection[int], *, verify: bool) -> dict[int, memoryview]:
        """Return private mappings of those of the entries that can be mapped, and stay aligned."""
        files: dict[Link, memoryview | None] = {}
        mapped = {}
        for index in indices:
            link, own, _ = self.source(index)
            file = files[link] if link in files else files.setdefault(link, link.file.map())
            entry = link.entries[own]
            if file is not None and entry.size and entry.start % 16 == 0:
                mapped[index] = file[entry.start : entry.stop]
        for link, windows in self._by_link(mapped).items() if verify else ():
            link.check(windows)
        self._patch(mapped)
        return mapped

    def read_bytes(self, index: int) -> bytearray:
        buffer = bytearray(self.entries[index].size)
        self.read({index: memoryview(buffer)}, verify=True)
        return buffer

    def windows(self, index: int, multiple: int = 1) -> Iterator[memoryview]:
        """Yield an entry's bytes in bounded memory. Their checksum is compared after the last.

        Each window is valid until the next, and its length is a multiple of `multiple`.
        """
        entry, (link, own, patched) = self.entries[index], self.source(index)
        patches = [(p, p.patches[entry.name]) for p in patched]
        numbers = [holder.rows(patch, entry.size) for holder, patch in patches]
        unit = math.lcm(multiple, *(patch.width for _, patch in patches))
        size = min(max(1, entry.size), max(1, max(_WINDOW, link.file.step) // unit) * unit)
        digest, start = xxhash.xxh3_64(), 0
        for window in link.windows(link.entries[own], np.empty(size, np.uint8).data):
            for (holder, patch), rows in zip(patches, numbers, strict=True):
                width = patch.width
                ends = np.array([start, start + len(window)], np.uint64) // width
                first, last = map(int, rows.searchsorted(ends.astype(rows.dtype)))
                values = np.empty((last - first) * width, np.uint8).data
                holder.file.read_into(patch.values.start + first * width, values)
                as_rows(window, width)[rows[first:last] - start // width] = as_rows(values, width)
            if patches:
                digest.update(window)
            start += len(window)
            yield window
        found = digest.hexdigest() if patches else link.entries[own].checksum
        if found != entry.checksum:
            for holder in patched:
                holder.check_all()
            raise self.damaged(f"the parts of {entry.name!r} do not add up to its checksum")

    def check_entries(self) -> None:
        """Check every byte that loading would read, and that the parts add up."""
        if self._sources is None:
            self.links[0].check_all()
        for index in range(len(self._sources or ())):
            for _ in self.windows(index):
                pass

    def _by_link(self, targets: Mapping[int, memoryview]) -> dict[Link, Mapping[int, memoryview]]:
        if self._sources is None:
            return {self.links[0]: targets}
        found: dict[Link, dict[int, memoryview]] = {}
        for index, memory in targets.items():
            link, own, _ = self._sources[index]
            found.setdefault(link, {})[own] = memory
        return {**found}

    def _patch(self, targets: Mapping[int, memoryview]) -> None:
        wanted: dict[Link, dict[str, memoryview]] = {}
        for index, memory in targets.items() if self._sources else ():
            for link in self.source(index).patched:
                wanted.setdefault(link, {})[self.entries[index].name] = memory
        for link in reversed(self.links):
            if link in wanted:
                link.apply(wanted[link])

    def _follow(self, opener: Callable[[str], Link]) -> None:
        seen = set()
        while (link := self.links[-1]).base is not None:
            if link.base in seen or len(seen) > LONGEST:
                raise self.damaged(f"the files that it depends on form a circle, by {link.base}")
            seen.add(link.base)
            path = link.base_path()
            try:
                self.links.append(base := opener(path))
            except MissingFileError:
                raise DamageError(
                    f"{self.path} is incremental, and needs {path}, which is missing. Copy the "
                    "whole directory, or make a file that stands alone from the original with "
                    "`netwright convert`.",
                    path,
                ) from None
            except EmptyFileError as error:
                raise DamageError(str(error), path) from None
            if base.base is not None:
                base.file.close()  # a long chain must not use up the process's descriptors
            if base.version is None or base.id != link.base_id:
                raise DamageError(
                    f"{path} is not the file that {link.path} was written against: it has been "
                    "replaced. Restore it from another copy.",
                    path,
                )

    def _read_manifest(self) -> None:
        own = self.links[0]
        try:
            if self.table is None or isinstance(self.table, str):
                raise ValueError("its table is not an entry")
            manifest, _, self.table = zlib.decompress(self.table).partition(b"\n")
            self.entries = [
                Entry(name, code, (*shape,), 0, math.prod(shape) * BITS_OF_CODE[code] // 8, digits)
                for name, code, shape, digits in json.loads(manifest)
                if type(name) is type(digits) is str and is_shape(shape)
            ]
        except (LookupError, TypeError, ValueError, RecursionError, zlib.error) as error:
            raise own.damaged(f"its list of entries is malformed ({error!r:.100})") from error
        is_unique = len({entry.name for entry in self.entries}) == len(self.entries)
        if not is_unique or content_id(entry.checksum for entry in self.entries) != own.id:
            raise own.damaged("its list of entries does not match its header")

    def _find_sources(self) -> list[Source]:
        pending: dict[str, list[Link]] = {entry.name: [] for entry in self.entries}
        found = {}
        for link in self.links:
            for name in link.whole.keys() & pending.keys():
                found[name] = Source(link, link.whole[name], pending.pop(name)[::-1])
            for name in link.patches.keys() & pending.keys():
                pending[name].append(link)
        for entry in self.entries:
            source = found.get(entry.name)
            stored = source and source.link.entries[source.index]
            if not source or not stored or stored[1:3] != entry[1:3]:
                raise self.damaged(f"none of the files that it depends on holds {entry.name!r}")
            if not source.patched and stored.checksum != entry.checksum:
                raise self.damaged(f"its base holds other bytes for {entry.name!r}")
        return [found[entry.name] for entry in self.entries]
