"""Read one safetensors file, whose header is checked on opening and whose bytes as they pass.

The safetensors library is not used here: it gives no entry's offset, so it cannot read ranges of
an object, nor hash bytes as they pass.
"""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import msgspec
import xxhash

from netwright._io.files import read_head
from netwright._io.kinds import kind_of_head
from netwright._io.readers import open_file, pieces
from netwright._io.storage import DamageError, is_url
from netwright._io.threads import in_threads
from netwright.archive._file._layout import BLANK, HEADER_LIMIT
from netwright.archive._file._memory import is_shape
from netwright.archive._types._dtypes import BITS_OF_CODE
from netwright.errors import ArchiveError

VERSIONS = ("1", "2")
_STEP = 1 << 20
_FIRST_READ = 16_384  # holds the whole header of a small or an incremental file
_OWN_CHECKSUM = re.compile(rb'"netwright\.header":"([0-9a-f]{16})"')


class Entry(NamedTuple):
    """An entry of a file, which lies from its byte `start` up to `stop`."""

    name: str
    code: str
    shape: tuple[int, ...]
    start: int
    stop: int
    checksum: str | None

    @classmethod
    def checked(cls, name: str, code: str, shape: list[int], start: int, checksum: Any) -> "Entry":
        """Make one from what a file says, or raise a LookupError, TypeError or ValueError."""
        bits = math.prod(shape) * BITS_OF_CODE[code] if is_shape(shape) else 1
        if bits % 8 or type(start) is not int or type(name) is not str:
            raise ValueError(f"{name!r:.60} has an impossible name, shape or place")
        return cls(name, code, (*shape,), start, start + bits // 8, checksum)

    @property
    def size(self) -> int:
        return self.stop - self.start


class Container:
    """An open file whose header is checked. `version` is None for a plain safetensors file."""

    def __init__(self, path: str, size: int | None = None) -> None:
        self.path = path
        self.file = open_file(path, size)
        try:
            header, data_start = self._read_header()
            self.metadata: dict[str, str] = header.pop("__metadata__", None) or {}
            self.version = self.metadata.get("netwright.version")
            self.entries = self._check_entries(header, data_start)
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

    def read(self, targets: Mapping[int, memoryview], *, verify: bool) -> None:
        """Fill a buffer for each of some entries, reading no other byte."""
        jobs = sorted(
            ((self.entries[i], to) for i, to in targets.items()), key=lambda j: j[0].start
        )
        in_threads(lambda run: self._read_run(run, verify), _weighed(_runs(jobs, self.file.step)))

    def check(self, mapped: Mapping[int, memoryview]) -> None:
        """Compare entries that are already in memory with their checksums."""
        jobs = [(self.entries[index], memory) for index, memory in mapped.items()]

        def check_run(run: _Run) -> None:
            for entry, memory in run:
                self.compare(entry, xxhash.xxh3_64(memory))

        in_threads(check_run, _weighed(_runs(jobs, _STEP)))

    def check_all(self) -> None:
        """Compare every entry with its checksum, in constant memory."""
        entries = sorted(self.entries, key=lambda entry: entry.start)
        with self.file.held():
            stream = pieces(
                self.file, self.file.size - sum(e.size for e in entries), self.file.size
            )
            piece = memoryview(b"")
            for entry in entries:
                digest = xxhash.xxh3_64()
                left = entry.size
                while left:
                    piece = piece or next(stream)
                    part = piece[:left]
                    piece = piece[left:]
                    digest.update(part)
                    left -= len(part)
                self.compare(entry, digest)

    def _read_run(self, run: "_Run", verify: bool) -> None:
        first = run[0][0].start
        step = self.file.step
        joined = memoryview(bytearray(run[-1][0].stop - first if len(run) > 1 else 0))
        self.file.read_into(first, joined)
        for entry, target in run:
            digest = xxhash.xxh3_64()
            for start in range(0, len(target), step):
                piece = target[start : start + step]
                if joined:
                    piece[:] = joined[entry.start - first : entry.stop - first]
                else:
                    self.file.read_into(entry.start + start, piece)
                if verify:
                    digest.update(piece)
            if verify:
                self.compare(entry, digest)

    def compare(self, entry: Entry, digest: xxhash.xxh3_64) -> None:
        if entry.checksum is not None and digest.hexdigest() != entry.checksum:
            raise self.damaged(f"the bytes of {entry.name!r} do not match their checksum")

    def _read_header(self) -> tuple[dict[str, Any], int]:
        size = self.file.size
        if size < 200 and not is_url(self.path):
            read_head(self.path)  # which explains an empty file, or a Git LFS pointer
        head = bytearray(min(size, _FIRST_READ))
        self.file.read_into(0, memoryview(head))
        length = int.from_bytes(head[:8], "little")
        if kind_of_head(bytes(head[:9])) == "pickle":
            raise DamageError(
                f"{self.path} is a pickle or zip file, as torch.save writes, and not an archive. "
                f"Convert it: netwright convert {self.path} -o NEW.safetensors",
                self.path,
            )
        if head[8:9] != b"{" or length > HEADER_LIMIT or length < 2:
            raise DamageError(
                f"{self.path} does not start like a safetensors file. It is of another kind, or "
                "its header is damaged; check the path, or restore it from another copy.",
                self.path,
            )
        if 8 + length > size:
            raise self.damaged(
                f"its header claims {length:,} bytes of a file of {size:,}, which may be truncated"
            )
        raw = head[: 8 + length] + bytes(max(0, 8 + length - len(head)))
        self.file.read_into(len(head), memoryview(raw)[len(head) :])
        try:
            header = msgspec.json.decode(memoryview(raw)[8:])
        except (ValueError, RecursionError) as error:
            raise self.damaged(f"its header is not JSON ({error})") from None
        metadata = header.get("__metadata__") or {}
        if not isinstance(metadata, dict) or not all(type(v) is str for v in metadata.values()):
            raise self.damaged("the metadata in its header is not a map of strings")
        # Several keys mark an archive, so no one flipped byte makes it look like a plain file.
        if any(key.startswith("netwright.") for key in metadata):
            self._check_own_header(raw, metadata.get("netwright.version"))
        return header, len(raw)

    def _check_own_header(self, raw: bytearray, version: str | None) -> None:
        match = _OWN_CHECKSUM.search(bytes(raw[:256]))
        if match is not None:
            raw[match.start(1) : match.end(1)] = BLANK.encode()
        if match is None or xxhash.xxh3_64_hexdigest(raw).encode() != match[1]:
            newer = "" if version in VERSIONS else f", unless its version {version!r} is newer"
            raise self.damaged(f"its header does not match its checksum{newer}")
        if version not in VERSIONS:
            raise ArchiveError(
                f"{self.path} has format version {version}, and this netwright reads up to "
                f"version {VERSIONS[-1]}. Upgrade netwright."
            )

    def _check_entries(self, header: dict[str, Any], data_start: int) -> list[Entry]:
        checksums = self.metadata.get("netwright.checksums")
        if self.version is not None and len(checksums or "") != 16 * len(header):
            raise self.damaged("its header does not have one checksum for each tensor")
        entries = []
        for index, (name, info) in enumerate(header.items()):
            checksum = checksums and checksums[16 * index : 16 * index + 16]
            try:
                start, stop = info["data_offsets"]
                entry = Entry.checked(
                    name, info["dtype"], info["shape"], data_start + start, checksum
                )
                if entry.size != stop - start:
                    raise ValueError
            except (TypeError, LookupError, ValueError):
                raise self.damaged(
                    f"its header gives {name!r} an impossible type, shape or size"
                ) from None
            entries.append(entry)
        end = data_start
        for entry in sorted(entries, key=lambda entry: entry[3:5]):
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


_Run = list[tuple[Entry, memoryview]]


def _runs(jobs: _Run, limit: int) -> Iterator[_Run]:
    """Join small neighbours, so that they cost one read."""
    run: _Run = []
    for job in jobs:
        if run and (job[0].start != run[-1][0].stop or job[0].stop - run[0][0].start > limit):
            yield run
            run = []
        run.append(job)
    if run:
        yield run


def _weighed(runs: Iterator[_Run]) -> list[tuple[_Run, int]]:
    return [(run, len(run[0][1]) if len(run) == 1 else 0) for run in runs]
