"""Read one safetensors file, whose header is checked on opening and whose bytes as they pass.

The safetensors library is not used here: it gives no entry's offset, so it cannot read ranges of
an object, nor hash bytes as they pass.
"""

import math
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import msgspec
import numpy as np
import xxhash

from netwright._io.files import read_head
from netwright._io.kinds import kind_of_head
from netwright._io.readers import open_file, read_range
from netwright._io.storage import DamageError, is_url
from netwright._io.threads import in_threads
from netwright.archive._file._layout import BLANK, HEADER_LIMIT
from netwright.archive._file._memory import populate
from netwright.archive._table import Count, Shape
from netwright.archive._types._dtypes import BITS_OF_CODE
from netwright.errors import ArchiveError

VERSIONS = ("1", "2")
_FIRST_READ = 16_384  # holds the whole header of a small or an incremental file
_OWN_CHECKSUM = re.compile(rb'"netwright\.header":"([0-9a-f]{16})"')


class _Listed(msgspec.Struct):
    """What the header says of an entry."""

    dtype: str
    shape: Shape
    data_offsets: tuple[Count, Count]


_parse_entry = msgspec.json.Decoder(_Listed).decode
_parse_header = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_parse_metadata = msgspec.json.Decoder(dict[str, str] | None).decode


class Entry(NamedTuple):
    """An entry of a file, which lies from its byte `start` up to `stop`."""

    name: str
    code: str
    shape: tuple[int, ...]
    start: int
    stop: int
    checksum: str | None

    @property
    def size(self) -> int:
        return self.stop - self.start


class Container:
    """An open file whose header is checked. `version` is None for a plain safetensors file."""

    def __init__(self, path: str, size: int | None = None) -> None:
        self.path = path
        self.file = open_file(path, size)
        try:
            raw = self._read_header()
            try:
                header = _parse_header(raw[8:])
                self.metadata = _parse_metadata(header.pop("__metadata__", b"null")) or {}
            except (ValueError, RecursionError) as error:
                raise self.damaged(f"its header is malformed ({error})") from None
            self.version = self.metadata.get("netwright.version")
            # Several keys mark an archive, so no one flipped byte makes it look like a plain file.
            if any(key.startswith("netwright.") for key in self.metadata):
                self._check_own_header(raw)
            self.entries = self._checked_entries(header, len(raw))
        except BaseException:
            self.file.close()
            raise

    def damaged(self, cause: str) -> DamageError:
        message = f"{self.path} is damaged: {cause}. Restore it from another copy."
        return DamageError(message, self.path)

    def read_table(self) -> str | bytearray | None:
        """Return the node table, or None for a plain safetensors file."""
        if self.version is None or "netwright.table" in self.metadata:
            return self.metadata.get("netwright.table")
        if not self.entries:
            raise self.damaged("it has no node table")
        table = bytearray(self.entries[-1].size)
        self.read({len(self.entries) - 1: memoryview(table)}, verify=True)
        return table

    def read(self, targets: Mapping[int, memoryview | None], *, verify: bool) -> None:
        """Fill a buffer for each of some entries, reading no other byte. None only checks one."""

        def read_run(run: list[int]) -> None:
            first = self.entries[run[0]]
            if len(run) == 1:
                deque(self.windows(first, self.file.step, targets[run[0]], verify=verify), 0)
                return
            joined = read_range(self.file, first.start, self.entries[run[-1]].stop)
            for index in run:
                entry = self.entries[index]
                data = joined[entry.start - first.start : entry.stop - first.start]
                if verify:
                    self.compare(entry, xxhash.xxh3_64(data))
                if (target := targets[index]) is not None:
                    target[:] = data

        with self.file.held():
            in_threads(read_run, [(run, self.entries[run[0]].size) for run in self._runs(targets)])

    def check(self, mapped: Mapping[int, memoryview]) -> None:
        """Compare entries that are already in memory with their checksums."""
        sizes = [(index, len(memory)) for index, memory in mapped.items()]
        in_threads(lambda i: self.compare(self.entries[i], xxhash.xxh3_64(mapped[i])), sizes)

    def check_all(self) -> None:
        """Compare every entry with its checksum, in constant memory."""
        self.read(dict.fromkeys(range(len(self.entries))), verify=True)

    def windows(
        self,
        entry: Entry,
        size: int,
        into: memoryview | None,
        *,
        verify: bool,
        is_mapped: bool = False,
    ) -> Iterator[memoryview]:
        """Yield an entry's bytes, `size` at a time. Its checksum is compared after the last.

        `into` is memory for all of them, which has them already if it `is_mapped`. Without it, a
        window is valid only until the next.
        """
        step = self.file.step
        digest = xxhash.xxh3_64()
        buffer = np.empty(min(size, entry.size), np.uint8).data if into is None else into
        for start in range(0, entry.size, size):
            window = buffer[: entry.size - start] if into is None else into[start : start + size]
            for offset in range(0, len(window), step):
                piece = window[offset : offset + step]
                if not is_mapped:
                    if into is not None:
                        populate(piece)
                    self.file.read_into(entry.start + start + offset, piece)
                if verify:
                    digest.update(piece)
            yield window
        if verify:
            self.compare(entry, digest)

    def compare(self, entry: Entry, digest: xxhash.xxh3_64) -> None:
        if entry.checksum is not None and digest.hexdigest() != entry.checksum:
            raise self.damaged(f"the bytes of {entry.name!r} do not match their checksum")

    def _runs(self, indices: Iterable[int]) -> list[list[int]]:
        """Join small neighbours, so that they cost one read."""
        runs: list[list[int]] = []
        stop = limit = -1
        for index in sorted(indices, key=lambda index: self.entries[index].start):
            entry = self.entries[index]
            if entry.start != stop or entry.stop > limit:
                runs.append([])
                limit = entry.start + self.file.step
            runs[-1].append(index)
            stop = entry.stop
        return runs

    def _read_header(self) -> bytes:
        """Return the header, after the eight bytes of its length."""
        size = self.file.size
        if size < 200 and not is_url(self.path):
            read_head(self.path)  # which explains an empty file, or a Git LFS pointer
        head = bytes(read_range(self.file, 0, _FIRST_READ))
        length = int.from_bytes(head[:8], "little")
        if kind_of_head(head) == "pickle":
            raise DamageError(
                f"{self.path} is a pickle or zip file, as torch.save writes, and not an archive. "
                f"Convert it: netwright convert {self.path} -o NEW.safetensors",
                self.path,
            )
        if head[8:9] != b"{" or length > HEADER_LIMIT:
            raise DamageError(
                f"{self.path} does not start like a safetensors file. It is of another kind, or "
                "its header is damaged; check the path, or restore it from another copy.",
                self.path,
            )
        if 8 + length > size:
            raise self.damaged(
                f"its header claims {length:,} bytes of a file of {size:,}, which may be truncated"
            )
        head = head[: 8 + length]
        return head + read_range(self.file, len(head), 8 + length)

    def _check_own_header(self, raw: bytes) -> None:
        is_known = self.version in VERSIONS
        own = _OWN_CHECKSUM.search(raw, 0, 256)
        blanked = raw.replace(own[1], BLANK.encode(), 1) if own else raw
        if not own or xxhash.xxh3_64_intdigest(blanked) != int(own[1], 16):
            newer = "" if is_known else f", unless its version {self.version!r} is newer"
            raise self.damaged(f"its header does not match its checksum{newer}")
        if not is_known:
            raise ArchiveError(
                f"{self.path} has format version {self.version}, and this netwright reads up to "
                f"version {VERSIONS[-1]}. Upgrade netwright."
            )

    def _checked_entries(self, header: dict[str, msgspec.Raw], end: int) -> list[Entry]:
        """Return the entries, which must fill the file from the header's `end` on."""
        checksums = self.metadata.get("netwright.checksums")
        if self.version is not None and len(checksums or "") != 16 * len(header):
            raise self.damaged("its header does not have one checksum for each tensor")
        entries = []
        for index, (name, text) in enumerate(header.items()):
            try:
                listed = _parse_entry(text)
                start, stop = listed.data_offsets
                if math.prod(listed.shape) * BITS_OF_CODE[listed.dtype] != 8 * (stop - start):
                    raise ValueError
            except (KeyError, ValueError):
                raise self.damaged(
                    f"its header gives {name!r} an impossible type, shape or size"
                ) from None
            checksum = checksums and checksums[16 * index : 16 * index + 16]
            shape = tuple(listed.shape)
            entries.append(Entry(name, listed.dtype, shape, end + start, end + stop, checksum))
        for entry in sorted(entries, key=lambda entry: (entry.start, entry.stop)):
            if entry.stop > self.file.size:
                raise self.damaged(
                    f"{entry.name!r} ends at byte {entry.stop:,}, but the file has "
                    f"{self.file.size:,} bytes, so it may be truncated"
                )
            if entry.start != end:
                raise self.damaged(f"{entry.name!r} starts at byte {entry.start:,}, not {end:,}")
            end = entry.stop
        if end != self.file.size:
            raise self.damaged(f"{self.file.size - end:,} bytes follow its last tensor")
        return entries
