"""Go forward through one shard, skipping as cheaply as its format allows."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from netwright.data._order import MAX_SIZE
from netwright.data._streams._files import DataFile
from netwright.data._streams._formats import Block, Span


class Mark(NamedTuple):
    """Where a file can be entered: the number of a sample, and the byte at which it begins."""

    sample: int = 0
    offset: int = 0


START = Mark()
WHOLE = Span()


class FileReader:
    """Reads a built-in format. Blocks that hold no wanted sample are not decoded."""

    def __init__(self, file: DataFile, span: Span, mark: Mark) -> None:
        self._file = file
        self._blocks = _blocks(file, span._replace(start=mark.offset or span.start))
        self._samples: list[object] = []
        self._first = self.seen = mark.sample
        self.mark = mark  # at or before the start of the last `take`
        self._block_mark = mark

    def take(self, start: int, stop: int) -> list[object]:
        """Return the samples in a range, as far as there are any. Ranges must come in order."""
        samples = self._samples[start - self._first : stop - self._first]
        self.mark = self._block_mark
        while self.seen < stop and (block := next(self._blocks, None)):
            self._first = self.seen
            self.seen += block.size
            if block.offset and self._file.codec is None:
                self._block_mark = Mark(self._first, block.offset)
            if self._first <= start:
                self.mark = self._block_mark
            with self._file.blamed():
                self._samples = block.decode() if start < self.seen else []
            samples += self._samples[max(0, start - self._first) : stop - self._first]
        return samples


def _blocks(file: DataFile, span: Span) -> Iterator[Block]:
    with file.opened(span.stop - span.start if file.format.is_lines else MAX_SIZE) as opened:
        yield from file.format.blocks(opened, span)


class FunctionReader:
    """Reads by the user's function, which can only be run from the shard's start."""

    mark = START

    def __init__(self, read: Callable[[Any], Iterable[object]], shard: object, name: str) -> None:
        self._samples = itertools.chain.from_iterable(_called(read, shard))
        self._name = name
        self.seen = 0

    def take(self, start: int, stop: int) -> list[object]:
        samples: list[object] = []
        try:
            for _ in itertools.islice(self._samples, start - self.seen):
                self.seen += 1
            samples.extend(itertools.islice(self._samples, stop - start))
        except Exception as error:
            count = self.seen + len(samples)
            error.add_note(f"Raised by read, after {count:,} samples of {self._name}.")
            raise
        self.seen += len(samples)
        return samples


def _called(read: Callable[[Any], Iterable[object]], shard: object) -> Iterator[Iterable[object]]:
    """Call `read` when the first sample is wanted, where a `StopIteration` cannot pass for none."""
    yield read(shard)


Reader = FileReader | FunctionReader
