"""An archive's entries, wherever their bytes are: in its own file, or in those that it depends on.

Opening checks every header down to the file that stands alone, so a base that is missing, is
another file of that name, or leads back to the start is refused before any data is read.
"""

import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Self, cast

import msgspec
import xxhash

from netwright._io.files import EmptyFileError
from netwright._io.storage import DamageError, is_url
from netwright._io.threads import in_threads
from netwright.archive._internal import Block
from netwright.errors import MissingFileError
from netwright.store._chains._link import Link, Neighbours, content_id
from netwright.store._chains._patching import Source, patched

_LONGEST = 1000  # files in a chain
_parse_manifest = msgspec.json.Decoder(list[tuple[str, str, tuple[int, ...], str]]).decode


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
        self._sources: list[Source] = []  # of an incremental file
        try:
            self.table: str | bytes | bytearray | None = own.read_table()
            if own.base is not None:
                self._follow(opener)
                self._read_manifest()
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
        return self._sources[index] if self._sources else Source(self.links[0], index, [])

    def read(self, targets: Mapping[int, memoryview], *, verify: bool) -> None:
        """Fill a buffer for each of some entries, reading no byte of another."""
        # A store's object can be replaced between two requests, and only checksums would tell.
        verify = verify or (len(self.links) > 1 and is_url(self.path))
        self._fill(targets, is_mapped=False, verify=verify)

    def map(self, indices: Collection[int], *, verify: bool) -> dict[int, memoryview]:
        """Return private mappings of those of the entries that can be mapped, and stay aligned."""
        mapping_of = cache(lambda link: link.file.map())
        mapped = {}
        for index in indices:
            link, own, _ = self.source(index)
            file = mapping_of(link)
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
        source = self.source(index)
        digest = xxhash.xxh3_64()
        with _held([source]):
            for window in patched(source, {}, multiple=multiple):
                if source.later:
                    digest.update(window)
                yield window
        if source.later and digest.hexdigest() != entry.checksum:
            raise self.damaged(f"the parts of {entry.name!r} do not add up to its checksum")

    def check_entries(self) -> None:
        """Check every byte that loading would read, and that the parts add up."""
        if len(self.links) == 1:
            self.links[0].check_all()
        for index in range(len(self._sources)):
            deque(self.windows(index), 0)

    def verify(self, depth: int = 0) -> None:
        """Read back, once each, the files from a depth on. Nothing is built on one before that."""
        for link in self.links[depth:]:
            if not link.is_verified:
                link.check_all()
                link.is_verified = True

    def _fill(self, targets: Mapping[int, memoryview], *, is_mapped: bool, verify: bool) -> None:
        whole: dict[Link, dict[int, memoryview]] = defaultdict(dict)
        pieced = []
        for index, memory in targets.items():
            if (source := self.source(index)).later:
                pieced.append((index, len(memory)))
            else:
                whole[source.link][source.number] = memory
        for link, own in whole.items():
            if not is_mapped:
                link.read(own, verify=verify)
            elif verify:
                link.check(own)
        join = partial(patched, known={}, is_mapped=is_mapped, verify=verify)
        with _held(self.source(index) for index, _ in pieced):
            in_threads(lambda i: deque(join(self.source(i), into=targets[i]), 0), pieced)

    def _follow(self, opener: Callable[[str], Link]) -> None:
        seen: set[str] = set()
        neighbours = Neighbours(self.path)
        while (link := self.links[-1]).base is not None:
            if link.base in seen or len(self.links) == _LONGEST:
                raise self.damaged(f"its bases form a circle or too long a chain, by {link.base}")
            seen.add(link.base)
            path = neighbours.path_of(link.base, link)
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
        """Take the table and the list of entries from its own file, and find where each lies."""
        try:
            manifest, _, self.table = zlib.decompress(cast(bytes, self.table)).partition(b"\n")
            listed = _parse_manifest(manifest)
        except (TypeError, ValueError, zlib.error) as error:
            raise self.damaged(f"its list of entries is malformed ({error!r:.100})") from error
        pending: dict[str, list[Link]] = {name: [] for name, *_ in listed}
        if len(pending) < len(listed) or content_id(row[3] for row in listed) != self.links[0].id:
            raise self.damaged("its list of entries does not match its header")
        found = {}
        for link in self.links:
            for name in link.whole.keys() & pending.keys():
                found[name] = Source(link, link.whole[name], pending.pop(name)[::-1])
            for name in link.patches.keys() & pending.keys():
                pending[name].append(link)
        self.entries = []
        for name, code, shape, checksum in listed:
            if name not in found:
                raise self.damaged(f"none of the files that it depends on holds {name!r}")
            link, number, later = found[name]
            stored = link.entries[number]
            if stored[1:3] != (code, shape) or not (later or stored.checksum == checksum):
                raise self.damaged(f"its base holds other bytes for {name!r}")
            self.entries.append(stored._replace(checksum=checksum))
            self._sources.append(found[name])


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
def _held(sources: Iterable[Source]) -> Iterator[None]:
    with ExitStack() as stack:
        for link in {link for source in sources for link in (source.link, *source.later)}:
            stack.enter_context(link.file.held())
        yield
