"""Go forward through one shard, skipping as cheaply as its format allows."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from netwright.data._order import MAX_SIZE
from netwright.data._streams._files import DataFile
from netwright.data._streams._formats import Block, Span

END = object()


class Mark(NamedTuple):
    """Where a file can be entered: the number of a sample, and the byte at which it begins."""

    sample: int = 0
    offset: int = 0


START = Mark()
WHOLE = Span()


class FileReader:
    """Reads a built-in format. Blocks that hold no wanted sample are not decoded."""

    def __init__(self, file: DataFile, span: Span = WHOLE, mark: Mark = START) -> None:
        self._file = file
        self._blocks = _blocks(file, span._replace(start=mark.offset or span.start))
        self._samples: list[object] = []
        self._first = self.seen = mark.sample
        self.mark = mark  # at or before the last sample that was asked for

    def get(self, index: int) -> object:
        """Return a sample, or `END`. No index may be lower than the one before."""
        while index >= self.seen:
            block = next(self._blocks, None)
            if block is None:
                return END
            self._first = self.seen
            self.seen += block.size
            if index < self.seen:
                with self._file.blamed():
                    self._samples = block.decode()
                if block.offset and self._file.codec is None:
                    self.mark = Mark(self._first, block.offset)
        return self._samples[index - self._first]

    def rest(self) -> list[object]:
        """Return all samples that are left."""
        with self._file.blamed():
            return [sample for block in self._blocks for sample in block.decode()]


def _blocks(file: DataFile, span: Span) -> Iterator[Block]:
    with file.opened(span.stop - span.start if file.format.is_lines else MAX_SIZE) as opened:
        yield from file.format.blocks(opened, span)


class FunctionReader:
    """Reads by the user's function, which can only be run from the shard's start."""

    mark = START

    def __init__(self, read: Callable[[Any], Iterable[object]], shard: object, name: str) -> None:
        self._samples = enumerate(itertools.chain.from_iterable(_called(read, shard)), 1)
        self._name = name
        self._last: object = None
        self.seen = 0

    def get(self, index: int) -> object:
        try:
            if index >= self.seen:
                for self.seen, self._last in self._samples:  # noqa: B020
                    if index < self.seen:
                        break
        except Exception as error:
            error.add_note(f"Raised by read, after {self.seen:,} samples of {self._name}.")
            raise
        return self._last if index < self.seen else END

    def rest(self) -> list[object]:
        return [sample for _, sample in self._samples]


def _called(read: Callable[[Any], Iterable[object]], shard: object) -> Iterator[Iterable[object]]:
    """Call `read` when the first sample is wanted, where a `StopIteration` cannot pass for none."""
    yield read(shard)


Reader = FileReader | FunctionReader
