"""The built-in formats. Each cuts an open file into blocks, which are decoded only if wanted.

A format is a function of the file and of a `Span`. To add one, list it in `FORMATS`.
"""

import codecs
import csv
import itertools
import json
import re
import struct
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any, NamedTuple

import msgspec

from netwright._extras import needs_extra
from netwright.data._order import MAX_SIZE

LARGEST_RECORD = 64 * 2**20
_TOO_LARGE = "the record is larger than 64 MiB. Split it, or pass a `read` of your own"
_NOT_UTF8 = "the text is not UTF-8. Save the file as UTF-8"
_BLOCK = 2**16  # bytes
_TAR = struct.Struct("100s24x12s12x8sc100x6s82x155s12x")  # the fields of a header that we read

File = IO[bytes]


class Span(NamedTuple):
    """Part of a file: the records that begin in a range of bytes, or Parquet's row groups."""

    start: int = 0
    stop: int = MAX_SIZE


class Block(NamedTuple):
    offset: int  # where a span may start in order to begin with this block, or 0
    size: int  # samples
    decode: Callable[[], list[Any]]


class RecordError(Exception):
    """A record cannot be read. It is `lines` lines after the one that begins at byte `offset`."""

    def __init__(self, cause: str, offset: int, lines: int = 0) -> None:
        super().__init__(cause)
        self.offset = offset
        self.lines = lines


def _lines(parse: Callable[[bytes], object], file: File, span: Span) -> Iterator[Block]:
    offset = span.start
    if offset:
        file.seek(offset - 1)
        offset += len(file.readline(span.stop - offset + 1)) - 1
    while offset < span.stop and (data := file.read(min(_BLOCK, span.stop - offset))):
        if not data.endswith(b"\n"):
            data += file.readline(LARGEST_RECORD + 2)
        last = data.rfind(b"\n", 0, _BLOCK) + 1
        if len(data) > LARGEST_RECORD and len(data[last:].rstrip(b"\r\n")) > LARGEST_RECORD:
            raise RecordError(_TOO_LARGE, offset + last)
        if b"\0" in data and b"\0\n\0" in data:  # UTF-16. The first test is far quicker.
            raise RecordError(_NOT_UTF8, 0)
        text = data if offset else data.removeprefix(codecs.BOM_UTF8)
        lines = text.splitlines() if b"\r" in text else text.split(b"\n")
        records = list(itertools.filterfalse(bytes.isspace, filter(None, lines)))
        yield Block(offset, len(records), partial(_parsed, parse, records, lines, offset))
        offset += len(data)


def _parsed(
    parse: Callable[[bytes], object], records: list[bytes], lines: list[bytes], offset: int
) -> list[object]:
    samples: list[object] = []
    try:
        samples.extend(map(parse, records))
    except (ValueError, RecursionError) as error:
        line = lines.index(records[len(samples)])
        reason = getattr(error, "msg", error)
        cause = f"this is not JSON Lines ({reason}). Put one whole record on each line"
        raise RecordError(
            _NOT_UTF8 if isinstance(error, UnicodeError) else cause, offset, line
        ) from None
    return samples


def _json(line: bytes) -> object:
    try:
        return msgspec.json.decode(line)
    except msgspec.DecodeError:  # Python also writes NaN and lone surrogates
        return json.loads(line.decode())


def _json_object(line: bytes) -> object:
    """Parse a line of a `.json` file, where an array would be the whole dataset."""
    sample = _json(line)
    if not isinstance(sample, dict):
        raise ValueError("it is not an object")
    return sample


def _in_blocks(
    records: Callable[[File, int], Iterator[tuple[object, int]]], file: File, span: Span
) -> Iterator[Block]:
    """Gather records, each of which comes with the byte at which the next one begins."""
    start = span.start
    samples = []
    for sample, end in records(file, start):
        samples.append(sample)
        if end - start >= _BLOCK:
            yield Block(start, len(samples), samples.copy)
            samples = []
            start = end
    yield Block(start, len(samples), samples.copy)


def _csv(delimiters: str, file: File, start: int) -> Iterator[tuple[object, int]]:
    """Read rows, split by whichever of `delimiters` the header has most of."""
    offset = 0  # `csv` never looks ahead, so between two rows this is where the second begins

    def lines() -> Iterator[str]:
        nonlocal offset
        while data := file.readline(LARGEST_RECORD + 1):
            if len(data) > LARGEST_RECORD:
                raise RecordError(_TOO_LARGE, offset)
            for line in data.splitlines(keepends=True):
                text = line.decode("utf-8" if offset else "utf-8-sig")
                offset += len(line)
                yield text.replace("\r\n", "\n")

    csv.field_size_limit(max(csv.field_size_limit(), LARGEST_RECORD))
    row_start = 0
    try:
        rest = lines()
        header = next((line for line in rest if line.strip(delimiters + " \r\n")), "")
        if hint := re.fullmatch(r"sep=(.)[\r\n]+", header):  # as Excel takes it
            delimiters = hint[1]
            header = next(rest, "")
        unquoted = "".join(header.split('"')[::2])
        delimiter = max(delimiters, key=unquoted.count)
        is_spaced = f"{delimiter} " in unquoted
        reader = partial(csv.reader, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
        rows = reader(itertools.chain([header], rest))
        names = [name.strip() for name in next(rows)]
        if len(set(filter(None, names))) < sum(map(bool, names)):
            raise RecordError("two columns have the same name. Rename one", 0)
        if start:
            offset = file.seek(start)
            rows = reader(lines())
        row_start = offset
        for row in rows:
            if "".join(row).strip():
                yield _named(names, row), offset
            row_start = offset
    except UnicodeError:
        raise RecordError(_NOT_UTF8, offset) from None
    except csv.Error as error:
        remedy = "Begin the file with one row of names, and quote fields that hold a delimiter"
        raise RecordError(f"this is not a CSV row ({error}). {remedy}", row_start) from None


def _named(names: list[str], row: list[str]) -> dict[str, str]:
    if len(row) != len(names):
        raise csv.Error(f"it has {len(row)} fields, and the header has {len(names)}")
    if all(names):
        return dict(zip(names, row, strict=True))
    fields = [*zip(names, row, strict=True)]
    if any(value and not name for name, value in fields[1:]):  # pandas leaves its index unnamed
        raise csv.Error("it has a value in a column without a name")
    return {name: value for name, value in fields if name or value}


def _tar(file: File, start: int) -> Iterator[tuple[object, int]]:
    """As in webdataset, neighbours whose names agree up to the first dot are one sample."""
    sample: dict[str, object] = {}
    for offset, path, data in _members(file, start):
        folder, slash, name = path.removeprefix("./").rpartition("/")
        stem, _, suffix = name.partition(".")
        if not stem:  # a hidden file
            continue
        key = folder + slash + stem
        if key != sample.get("__key__") or suffix in sample:
            if sample:
                yield sample, offset
            sample = {"__key__": key}
        sample[suffix] = data
    if sample:
        yield sample, 0


def _members(file: File, offset: int) -> Iterator[tuple[int, str, bytes]]:
    """Yield each file of a tar with its offset and path, several times as fast as `tarfile`."""
    if offset:
        file.seek(offset)
    first = offset  # of the headers that describe one member
    long_path = None
    has_ended = False
    while header := file.read(_TAR.size):
        has_ended = not (header[0] or any(header))
        if has_ended:  # but another archive may have been appended
            first = offset = offset + len(header)
            continue
        path, size, checksum, kind, magic, folder = _TAR.unpack(header.ljust(_TAR.size))
        # The lower half of an Adler-32 is one more than the sum of the bytes, modulo 65,521.
        total = zlib.adler32(header) % 2**16 - 1 - sum(checksum) + 8 * ord(" ")
        if (total - _octal(checksum)) % 65521:
            raise ValueError(f"there is no valid tar header at byte {offset:,}")
        path = long_path or _until_zero(path)
        if folder[0] and magic == b"ustar\0" and not long_path:
            path = _until_zero(folder) + b"/" + path
        name = path.decode(errors="surrogateescape")
        size = _octal(size)
        if size > LARGEST_RECORD:
            raise ValueError(f"at {name}, {_TOO_LARGE}")
        data = file.read(size)
        if len(data) < size:
            raise ValueError(f"it ends inside {name}")
        offset += _TAR.size + size + len(file.read(-size % _TAR.size))
        if kind in b"12S" or (kind == b"x" and b" GNU.sparse." in data):
            raise ValueError(
                f"{name} is a link or a sparse file. Make the archive with "
                "tar --dereference --hard-dereference, and without --sparse"
            )
        if kind == b"L":
            long_path = _until_zero(data)
        elif kind == b"x":
            found = re.search(rb"(?m)^\d+ path=(.*)", data)
            long_path = found and found[1]
        else:
            if kind in b"07\0" and not name.endswith("/"):
                yield first, name, data
            first = offset
            long_path = None
    if not has_ended:
        raise ValueError(f"it is cut off at byte {offset:,}")


def _until_zero(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _octal(field: bytes) -> int:
    """Return a header's number, or more than any record has if it is none."""
    try:
        return int(_until_zero(field).strip() or b"0", 8)
    except ValueError:
        return MAX_SIZE


def open_parquet(file: File) -> Any:
    with needs_extra("Reading Parquet"):
        import pyarrow.parquet
    return pyarrow.parquet.ParquetFile(file, buffer_size=16 * _BLOCK, pre_buffer=False)


def _parquet(file: File, span: Span) -> Iterator[Block]:
    table = open_parquet(file)
    for number in range(span.start, min(span.stop, table.num_row_groups)):
        group = table.metadata.row_group(number)
        size = min(max(1, 4 * _BLOCK * group.num_rows // max(1, group.total_byte_size)), 1024)
        batches = enumerate(table.iter_batches(size, [number], use_threads=False))
        for wanted, first in enumerate(range(0, group.num_rows, size)):
            yield Block(0, min(size, group.num_rows - first), partial(_rows, batches, wanted))


def _rows(batches: Iterator[tuple[int, Any]], wanted: int) -> list[Any]:
    rows: list[Any] = next(batch for number, batch in batches if number == wanted).to_pylist()
    return rows


class Format(NamedTuple):
    blocks: Callable[[File, Span], Iterator[Block]]
    is_lines: bool = False  # a span may start at any byte


_JSON_LINES = Format(partial(_lines, _json), is_lines=True)
PARQUET = Format(_parquet)
FORMATS = {
    ".jsonl": _JSON_LINES,
    ".ndjson": _JSON_LINES,
    ".json": Format(partial(_lines, _json_object), is_lines=True),
    ".txt": Format(partial(_lines, bytes.decode), is_lines=True),
    ".csv": Format(partial(_in_blocks, partial(_csv, ",;\t|"))),
    ".tsv": Format(partial(_in_blocks, partial(_csv, "\t,;|"))),
    ".parquet": PARQUET,
    ".tar": Format(partial(_in_blocks, _tar)),
}
