"""The built-in formats. Each cuts an open file into blocks, which are decoded only if wanted.

A format is a function of the file and of a `Span`. To add one, list it in `FORMATS`.
"""

import codecs
import csv
import itertools
import json
import posixpath
import tarfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any, NamedTuple, Self

import msgspec

from netwright._extras import needs_extra
from netwright.data._order import MAX_SIZE

LARGEST_RECORD = 64 * 2**20
_TOO_LARGE = "the record is larger than 64 MiB. Split it, or pass a `read` of your own"
_NOT_UTF8 = "the text is not UTF-8. Save the file as UTF-8"
_BLOCK = 2**16  # bytes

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
        if b"\0" in data and (b"\n\0" in data or b"\0\n" in data):  # UTF-16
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


class _CsvLines:
    """A file's lines for `csv`, which never looks ahead, so `offset` is where a row begins."""

    def __init__(self, file: File, offset: int) -> None:
        self.file = file
        self.offset = offset

    def __iter__(self) -> Iterator[str]:
        while data := self.file.readline(LARGEST_RECORD + 1):
            if len(data) > LARGEST_RECORD:
                raise RecordError(_TOO_LARGE, self.offset)
            for line in data.splitlines(keepends=True):
                try:
                    text = line.decode("utf-8" if self.offset else "utf-8-sig")
                except UnicodeError:
                    raise RecordError(_NOT_UTF8, self.offset) from None
                self.offset += len(line)
                yield text.replace("\r\n", "\n")


def _csv(file: File, span: Span) -> Iterator[Block]:
    csv.field_size_limit(max(csv.field_size_limit(), LARGEST_RECORD))
    lines = _CsvLines(file, 0)
    rest = iter(lines)
    header = next(filter(str.strip, rest), "")
    delimiter = max(",;\t|", key="".join(header.split('"')[::2]).count)
    rows = csv.reader(itertools.chain([header], rest), delimiter=delimiter, strict=True)
    start = offset = span.start
    samples: list[object] = []
    try:
        names = [name.strip() for name in next(rows)]
        if len(set(filter(None, names))) < sum(map(bool, names)):
            raise RecordError("two columns have the same name. Rename one", 0)
        if start:
            lines = _CsvLines(file, file.seek(start))
            rows = csv.reader(lines, delimiter=delimiter, strict=True)
        offset = lines.offset
        for row in rows:
            if "".join(row).strip():
                samples.append(_named(names, row))
            offset = lines.offset
            if offset - start >= _BLOCK:
                yield Block(start, len(samples), samples.copy)
                samples = []
                start = offset
    except csv.Error as error:
        remedy = "Begin the file with one row of names, and quote fields that hold a delimiter"
        raise RecordError(f"this is not a CSV row ({error}). {remedy}", offset) from None
    yield Block(start, len(samples), samples.copy)


def _named(names: list[str], row: list[str]) -> dict[str, str]:
    if len(row) != len(names):
        raise csv.Error(f"it has {len(row)} fields, and the header has {len(names)}")
    fields = [*zip(names, row, strict=True)]
    if any(value and not name for name, value in fields[1:]):  # pandas leaves its index unnamed
        raise csv.Error("it has a value in a column without a name")
    return {name: value for name, value in fields if name or value}


class _Member(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> Self:
        """Refuse a damaged or missing header, which `tarfile` takes for the archive's end."""
        try:
            return super().fromtarfile(tar)
        except tarfile.HeaderError as error:
            if isinstance(error, tarfile.EOFHeaderError):  # type: ignore[attr-defined]
                raise
            raise tarfile.ReadError(f"{error} at byte {tar.offset:,}") from None


def _tar(file: File, span: Span) -> Iterator[Block]:
    """As in webdataset, neighbours whose names agree up to the first dot are one sample."""
    if span.start:
        file.seek(span.start)
    sample: dict[str, object] = {}
    offset = 0
    with tarfile.open(fileobj=file, mode="r:" if file.seekable() else "r|", tarinfo=_Member) as tar:
        while (member := tar.next()) is not None:
            tar.members.clear()  # type: ignore[attr-defined]
            folder, name = posixpath.split(member.name.removeprefix("./"))
            if not member.isfile() or name.startswith("."):
                continue
            if member.size > LARGEST_RECORD:
                raise tarfile.ReadError(f"at {member.name}, {_TOO_LARGE}")
            stem, _, suffix = name.partition(".")
            key = posixpath.join(folder, stem)
            if key != sample.get("__key__") or suffix in sample:
                if sample:
                    yield Block(offset, 1, [sample].copy)
                sample = {"__key__": key}
                offset = member.offset
            sample[suffix] = data = tar.fileobj.read(member.size)
            if len(data) < member.size:
                raise tarfile.ReadError(f"it ends inside {member.name}")
    if sample:
        yield Block(offset, 1, [sample].copy)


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
    ".csv": Format(_csv),
    ".tsv": Format(_csv),
    ".parquet": PARQUET,
    ".tar": Format(_tar),
}
