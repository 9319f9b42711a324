"""Keep large arrays in a temporary file, so that only those in use take memory.

The file has no name, so nothing is left behind if the process is killed.
"""

import mmap
import tempfile
import weakref
from collections.abc import Callable
from functools import cached_property
from typing import IO, TypeVar, cast

import numpy as np

T = TypeVar("T")

_SMALLEST = 1 << 20  # bytes


class Spill:
    """`keep(array)` returns a function that gives the array back."""

    def __init__(self) -> None:
        self._mapped: Callable[[], mmap.mmap | None] = lambda: None

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile(prefix="netwright-")  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def keep(self, item: T) -> Callable[[], T]:
        """Store a large array of numbers. Anything else stays in memory."""
        if not isinstance(item, np.ndarray) or item.nbytes < _SMALLEST or item.dtype.hasobject:
            return lambda: item
        shape, dtype, file = item.shape, item.dtype, self._file
        start = file.seek(-file.seek(0, 2) % 64, 2)
        file.write(np.ascontiguousarray(item).reshape(-1).view(np.uint8).data)
        file.flush()
        self._mapped = lambda: None
        return lambda: cast(T, np.ndarray(shape, dtype, self._map(), start))

    def _map(self) -> mmap.mmap:
        """Map the file for as long as any array reads it."""
        if (mapped := self._mapped()) is None:
            mapped = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_COPY)
            self._mapped = weakref.ref(mapped)
        return mapped
