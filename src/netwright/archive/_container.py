"""The safetensors container, with the checksums and the node table that make it an archive.

The safetensors library is not used here: it gives no entry's offset, so it cannot read ranges of
an object, nor hash bytes as they pass.
"""

import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, Self

import xxhash

from netwright._io.files import read_head
from netwright._io.storage import LocalFile, RemoteFile, is_url
from netwright.archive._dtypes import BITS_OF_CODE
from netwright.errors import ArchiveError

VERSION = 1
HEADER_LIMIT = 100_000_000  # the safetensors library's
_LARGEST_TABLE_IN_HEADER = 32 << 20
_STEP = 1 << 20
_BLANK = "0" * 16
_OWN_CHECKSUM = re.compile(rb'"netwright\.header":"([0-9a-f]{16})"')


class DamageError(ArchiveError):
    """The file's bytes are not those that were written."""


class Block(NamedTuple):
    """An entry to write."""

    name: str
    code: str
    shape: tuple[int, ...]
    size: int
    chunks: Callable[[], Iterable[memoryview]]

    @classmethod
    def of_bytes(cls, name: str, data: bytes) -> "Block":
        return cls(name, "U8", (len(data),), len(data), lambda: [memoryview(data)])


class Entry(NamedTuple):
    """An entry of a file, which lies from its byte `start` up to `stop`."""

    name: str
    code: str
    shape: tuple[int, ...]
    start: int
    stop: int
    checksum: str | None


class Layout:
    """A file to write: the header but for its checksums, and the order of the blocks."""

    def __init__(self, table: str, blocks: Sequence[Block], spill_name: str) -> None:
        spills = len(table) > _LARGEST_TABLE_IN_HEADER
        self.blocks = [*blocks, Block.of_bytes(spill_name, table.encode())] if spills else [*blocks]
        # The library allows no padding, so alignment comes from the order alone.
        sizes = [block.size for block in self.blocks]
        self._order = sorted(range(len(sizes)), key=lambda i: -math.gcd(sizes[i], 64))
        offsets, end = {}, 0
        for index in self._order:
            offsets[index] = end, end + sizes[index]
            end += sizes[index]
        metadata = {
            "format": "pt",
            "netwright.version": str(VERSION),
            "netwright.header": _BLANK,
            "netwright.checksums": _BLANK * len(sizes),
        } | ({} if spills else {"netwright.table": table})
        header = {"__metadata__": metadata} | {
            block.name: {"dtype": block.code, "shape": block.shape, "data_offsets": offsets[index]}
            for index, block in enumerate(self.blocks)
        }
        text = json.dumps(
            header, separators=(",", ":"), ensure_ascii=False, check_circular=False
        ).encode()
        text += b" " * (-(8 + len(text)) % 64)
        if len(text) > HEADER_LIMIT:
            raise ArchiveError(
                f"{len(sizes):,} tensors need a header of {len(text):,} bytes, and safetensors "
                f"allows {HEADER_LIMIT:,}. Stack small tensors, or save several files."
            )
        self._header = len(text).to_bytes(8, "little") + text

    def digest(self) -> int:
        digest = xxhash.xxh3_64(self._header)
        for block in self.blocks:
            for chunk in block.chunks():
                digest.update(chunk)
        return digest.intdigest()

    def write(self, path: Path) -> None:
        checksums = [_BLANK] * len(self.blocks)
        with open(path, "wb", buffering=_STEP) as file:
            flushed = file.seek(len(self._header))
            for index in self._order:
                digest = xxhash.xxh3_64()
                for chunk in self.blocks[index].chunks():
                    while len(chunk) > _STEP:
                        piece, chunk = chunk[:_STEP], chunk[_STEP:]
                        digest.update(piece)
                        file.write(piece)
                        flushed = _start_writeback(file, flushed)
                    digest.update(chunk)
                    file.write(chunk)
                checksums[index] = digest.hexdigest()
            header = bytearray(self._header)
            _overwrite(header, b'"netwright.checksums":"', "".join(checksums))
            _overwrite(header, b'"netwright.header":"', xxhash.xxh3_64_hexdigest(header))
            file.seek(0)
            file.write(header)


def _start_writeback(file: Any, flushed: int) -> int:
    """Keep the disk busy while we write, so that the final fsync finds little to do."""
    position: int = file.tell()
    if position - flushed < 16 * _STEP or not hasattr(os, "posix_fadvise"):
        return flushed
    os.posix_fadvise(file.fileno(), flushed, position - flushed, os.POSIX_FADV_DONTNEED)
    return position


def _overwrite(header: bytearray, after: bytes, text: str) -> None:
    start = header.index(after) + len(after)
    header[start : start + len(text)] = text.encode()


class Container:
    """An open file whose header is checked. `table` is None for a plain safetensors file."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.file = RemoteFile(path) if is_url(path) else LocalFile(path)
        try:
            header, data_start = self._read_header()
            self.metadata: dict[str, str] = header.pop("__metadata__", None) or {}
            self.entries = self._check_entries(header, data_start)
            self.table: str | bytes | None = self.metadata.get("netwright.table")
            if self.table is None and "netwright.version" in self.metadata and self.entries:
                self.table = self.read_bytes(len(self.entries) - 1)
        except BaseException:
            self.file.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.file.close()

    def damaged(self, cause: str) -> DamageError:
        return DamageError(f"{self.path} is damaged: {cause}. Restore it from another copy.")

    def read_bytes(self, index: int) -> bytes:
        entry = self.entries[index]
        buffer = bytearray(entry.stop - entry.start)
        self.read({index: memoryview(buffer)}, verify=True)
        return bytes(buffer)

    def read(self, targets: Mapping[int, memoryview], *, verify: bool) -> None:
        """Fill a buffer for each of some entries, reading no other byte."""
        jobs = sorted(
            ((self.entries[i], to) for i, to in targets.items()), key=lambda j: j[0].start
        )
        _in_threads(lambda run: self._read_run(run, verify), list(_runs(jobs, self.file.step)))

    def check(self, mapped: Mapping[int, memoryview]) -> None:
        """Compare entries that are already in memory with their checksums."""
        jobs = [(self.entries[index], memory) for index, memory in mapped.items()]

        def check_run(run: _Run) -> None:
            for entry, memory in run:
                self._compare(entry, xxhash.xxh3_64(memory))

        _in_threads(check_run, list(_runs(jobs, _STEP)))

    def check_all(self) -> None:
        """Compare every entry with its checksum, in constant memory."""
        buffer = memoryview(bytearray(self.file.step))
        for entry in self.entries:
            digest = xxhash.xxh3_64()
            for start in range(entry.start, entry.stop, len(buffer)):
                piece = buffer[: entry.stop - start]
                self.file.read_into(start, piece)
                digest.update(piece)
            self._compare(entry, digest)

    def _read_run(self, run: "_Run", verify: bool) -> None:
        first, step = run[0][0].start, self.file.step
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
                self._compare(entry, digest)

    def _compare(self, entry: Entry, digest: xxhash.xxh3_64) -> None:
        if entry.checksum is not None and digest.hexdigest() != entry.checksum:
            raise self.damaged(f"the bytes of {entry.name!r} do not match their checksum")

    def _read_header(self) -> tuple[dict[str, Any], int]:
        size = self.file.size
        if size < 200 and not is_url(self.path):
            read_head(self.path)  # which explains an empty file, or a Git LFS pointer
        head = bytearray(min(size, 9))
        self.file.read_into(0, memoryview(head))
        length = int.from_bytes(head[:8], "little")
        if head[8:] != b"{" and head.startswith(
            (b"PK\x03\x04", *(b"\x80%c" % n for n in range(6)))
        ):
            raise DamageError(
                f"{self.path} is a pickle or zip file, as torch.save writes, and not an archive. "
                f"Convert it: netwright convert {self.path} -o NEW.safetensors"
            )
        if head[8:] != b"{" or length > HEADER_LIMIT or length < 2:
            raise DamageError(
                f"{self.path} does not start like a safetensors file. It is of another kind, or "
                "its header is damaged; check the path, or restore it from another copy."
            )
        if 8 + length > size:
            raise self.damaged(
                f"its header claims {length:,} bytes of a file of {size:,}, which may be truncated"
            )
        raw = bytearray(8 + length)
        self.file.read_into(0, memoryview(raw))
        try:
            header = json.loads(raw[8:].decode())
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
            raw[match.start(1) : match.end(1)] = _BLANK.encode()
        if match is None or xxhash.xxh3_64_hexdigest(raw).encode() != match[1]:
            newer = "" if version == str(VERSION) else f", unless its version {version!r} is newer"
            raise self.damaged(f"its header does not match its checksum{newer}")
        if version != str(VERSION):
            raise ArchiveError(
                f"{self.path} has format version {version}, and this netwright reads version "
                f"{VERSION}. Upgrade netwright."
            )

    def _check_entries(self, header: dict[str, Any], data_start: int) -> list[Entry]:
        checksums = self.metadata.get("netwright.checksums")
        entries = []
        for index, (name, info) in enumerate(header.items()):
            try:
                code, shape, (start, stop) = info["dtype"], (*info["shape"],), info["data_offsets"]
                whole = all(type(n) is int and 0 <= n < 1 << 63 for n in (*shape, start, stop))
                bits = math.prod(shape) * BITS_OF_CODE[code] if whole and len(shape) < 66 else -1
            except (TypeError, KeyError, ValueError):
                bits = -1
            if bits < 0 or bits != 8 * (stop - start):
                raise self.damaged(f"its header gives {name!r} an impossible type, shape or size")
            checksum = None if checksums is None else checksums[16 * index : 16 * index + 16]
            entries.append(
                Entry(name, code, shape, data_start + start, data_start + stop, checksum)
            )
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


def _in_threads(work: Callable[[_Run], None], runs: list[_Run]) -> None:
    """Share out the large entries. Small ones hold the interpreter's lock, and gain nothing."""
    large = [run for run in runs if len(run) == 1 and len(run[0][1]) >= _STEP]
    if len(large) < 2:
        list(map(work, runs))
        return
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        results = pool.map(work, large)
        for run in runs:
            if len(run) > 1 or len(run[0][1]) < _STEP:
                work(run)
        list(results)
