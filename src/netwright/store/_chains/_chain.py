"""An archive's entries, wherever their bytes are: in its own file, or in those that it depends on.

Opening checks every header down to the file that stands alone, so a base that is missing, is
another file of that name, or leads back to the start is refused before any data is read.
"""

import json
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple, Self

import xxhash

from netwright._io.files import EmptyFileError
from netwright._io.storage import DamageError, is_url
from netwright._io.threads import in_threads
from netwright.archive._internal import Block, Entry
from netwright.errors import MissingFileError
from netwright.store._chains._link import Link, Neighbours, content_id
from netwright.store._chains._patching import RowNumbers, patched

LONGEST = 1000  # files in a chain


class Source(NamedTuple):
    """An entry is entry `number` of `link`, with the rows of the `patched` written over it."""

    link: Link
    number: int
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
        own = opener(path)
        self.path = path
        self.links = [own]
        self.entries = [own.entries[index] for index in own.whole.values()]
        self._sources: list[Source] | None = None
        try:
            self.table: str | bytes | bytearray | None = own.read_table()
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

    def damaged(self, cause: str) -> DamageError:
        return self.links[0].damaged(cause)

    def source(self, index: int) -> Source:
        return Source(self.links[0], index, []) if self._sources is None else self._sources[index]

    def read(self, targets: Mapping[int, memoryview], *, verify: bool) -> None:
        """Fill a buffer for each of some entries, reading no byte of another."""
        # A store's object can be replaced between two requests, and only checksums would tell.
        self._fill(
            targets, is_mapped=False, verify=verify or (bool(self._sources) and is_url(self.path))
        )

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
        self._fill(mapped, is_mapped=True, verify=verify)
        return mapped

    def blocks(self) -> list[Block]:
        """Return the entries as blocks, which read their bytes when they are written."""
        return [
            Block(
                entry.name,
                entry.code,
                entry.shape,
                entry.size,
                partial(self.windows, number),
                False,
            )
            for number, entry in enumerate(self.entries)
        ]

    def windows(self, index: int, multiple: int = 1) -> Iterator[memoryview]:
        """Yield an entry's bytes in bounded memory. Their checksum is compared after the last.

        Each window is valid until the next, and its length is a multiple of `multiple`.
        """
        entry = self.entries[index]
        link, own, later = self.source(index)
        digest = xxhash.xxh3_64()
        with _held([link, *later]):
            for window in patched(entry, (link, link.entries[own]), later, {}, multiple=multiple):
                if later:
                    digest.update(window)
                yield window
        if later and digest.hexdigest() != entry.checksum:
            raise self.damaged(f"the parts of {entry.name!r} do not add up to its checksum")

    def check_entries(self) -> None:
        """Check every byte that loading would read, and that the parts add up."""
        if self._sources is None:
            self.links[0].check_all()
        for index in range(len(self._sources or ())):
            for _ in self.windows(index):
                pass

    def verify(self, depth: int = 0) -> None:
        """Read back, once each, the files from a depth on. Nothing is built on one before that."""
        for link in self.links[depth:]:
            if not link.is_verified:
                link.check_all()
                link.is_verified = True

    def _fill(self, targets: Mapping[int, memoryview], *, is_mapped: bool, verify: bool) -> None:
        whole: dict[Link, dict[int, memoryview]] = {}
        pieced: dict[int, Source] = {}
        for index, memory in targets.items() if self._sources else ():
            if (source := self.source(index)).patched:
                pieced[index] = source
            else:
                whole.setdefault(source.link, {})[source.number] = memory
        for link, own in whole.items() if self._sources else [(self.links[0], targets)]:
            if not is_mapped:
                with link.file.held():
                    link.read(own, verify=verify)
            elif verify:
                link.check(own)
        known: RowNumbers = {}

        def piece_together(index: int) -> None:
            link, own, later = pieced[index]
            root = (link, link.entries[own])
            entry = self.entries[index]
            into = targets[index]
            for _ in patched(
                entry, root, later, known, into=into, is_mapped=is_mapped, verify=verify
            ):
                pass

        if pieced:
            with _held({link for s in pieced.values() for link in (s.link, *s.patched)}):
                in_threads(piece_together, {index: len(targets[index]) for index in pieced}.items())

    def _follow(self, opener: Callable[[str], Link]) -> None:
        seen = set[str]()
        neighbours = Neighbours(self.path)
        while (link := self.links[-1]).base is not None:
            if link.base in seen or len(seen) > LONGEST:
                raise self.damaged(f"the files that it depends on form a circle, by {link.base}")
            seen.add(link.base)
            path = neighbours.base_of(link)
            try:
                base = opener(path)
            except MissingFileError:
                raise DamageError(
                    f"{self.path} is incremental, and needs {path}, which is missing. Copy the "
                    "whole directory, or make a file that stands alone from the original with "
                    "`netwright convert`.",
                    path,
                ) from None
            except EmptyFileError as error:
                raise DamageError(str(error), path) from None
            self.links.append(base)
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
                Entry.checked(name, code, shape, 0, digits)
                for name, code, shape, digits in json.loads(manifest)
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
            stored = source and source.link.entries[source.number]
            if not source or not stored or stored[1:3] != entry[1:3]:
                raise self.damaged(f"none of the files that it depends on holds {entry.name!r}")
            if not source.patched and stored.checksum != entry.checksum:
                raise self.damaged(f"its base holds other bytes for {entry.name!r}")
        return [found[entry.name] for entry in self.entries]


class Headers:
    """The headers of a writer's newest chain. Each is read again only if its file has changed."""

    def __init__(self) -> None:
        self._links: dict[str, Link] = {}

    def chain(self, path: str) -> Chain:
        """Open a chain, with no file held open, and forget whatever is not in it."""
        chain = Chain(path, self._link)
        self._links = {link.path: link for link in chain.links}
        return chain

    def forget(self, path: str) -> None:
        """Call it when a file is rewritten, which its time may be too coarse to tell."""
        self._links.pop(path, None)

    def _link(self, path: str) -> Link:
        link = self._links.get(path)
        return link if link is not None and link.file.is_current() else Link.header(path)


@contextmanager
def _held(links: Iterable[Link]) -> Iterator[None]:
    with ExitStack() as stack:
        for link in links:
            stack.enter_context(link.file.held())
        yield
