"""Keep large arrays in a temporary file, so that only those in use take memory.

The file has no name, so nothing is left behind if the process is killed.
"""

import dataclasses
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import IO, TYPE_CHECKING, Any, TypeVar, cast

import numpy as np

from netwright.errors import FileError

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

T = TypeVar("T")
Record = TypeVar("Record", bound="DataclassInstance")

_SMALLEST = 1 << 18  # bytes
_MAPPED = 1 << 24  # bytes from which an array is mapped, which takes a file descriptor
_RECENT = 2  # arrays that stay in memory, so that reading one again and again costs nothing


class Spill:
    """`keep(item)` returns a function that gives the item back."""

    def __init__(self) -> None:
        self._recent: dict[int, np.ndarray] = {}

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile(prefix="netwright-")  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def keep(self, item: T) -> Callable[[], T]:
        """Store a large array of numbers. Anything else stays in memory."""
        if not isinstance(item, np.ndarray) or item.nbytes < _SMALLEST or item.dtype.hasobject:
            return lambda: item
        shape = item.shape
        dtype = item.dtype
        try:
            start = self._file.seek(-self._file.seek(0, 2) % 64, 2)
            self._file.write(np.ascontiguousarray(item).reshape(-1).view(np.uint8).data)
            self._file.flush()
        except OSError as error:
            raise FileError(
                f"the export cannot write to {tempfile.gettempdir()}: {error.strerror}. Make room "
                "there, or set TMPDIR to another folder."
            ) from None
        if item.nbytes >= _MAPPED:
            return lambda: cast(T, np.asarray(np.memmap(self._file, dtype, "c", start, shape)))
        return lambda: cast(T, self._read(start, shape, dtype))

    def keep_fields(self, record: Record) -> Callable[[], Record]:
        """Store the large arrays among a dataclass's fields."""
        names = [field.name for field in dataclasses.fields(record) if field.init]
        kind = type(record)
        kept = {name: self.keep(getattr(record, name)) for name in names}
        return lambda: kind(**{name: load() for name, load in kept.items()})

    def keep_all(self, arrays: Mapping[str, object]) -> dict[str, "Kept"]:
        """Store the values for a `LazyDict`."""
        return {name: Kept(self.keep(array)) for name, array in arrays.items()}

    def _read(self, start: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        if (array := self._recent.pop(start, None)) is None:
            array = np.empty(shape, dtype)
            self._file.seek(start)
            self._file.readinto(array.reshape(-1).view(np.uint8).data)  # type: ignore[attr-defined]
        self._recent = dict([*self._recent.items(), (start, array)][-_RECENT:])
        return array


def on_disk(array: np.ndarray | None) -> np.ndarray | None:
    """Return a large array as a mapped file, so that many of them take the memory of one."""
    return array if array is None or array.nbytes < _MAPPED else Spill().keep(array)()


@dataclasses.dataclass(frozen=True)
class Kept:
    load: Callable[[], object]


class LazyDict(dict[str, Any]):
    """A dict that loads a `Kept` value when it is read, so a metric holds only what it uses."""

    def __getitem__(self, name: str) -> Any:
        value = super().__getitem__(name)
        return value.load() if isinstance(value, Kept) else value

    def __iter__(self) -> Iterator[str]:  # makes `dict(self)` go through `__getitem__`
        return super().__iter__()

    def __getattribute__(self, name: str) -> Any:
        if name in ("get", "items", "values", "copy", "pop", "popitem", "setdefault"):
            self.update({key: self[key] for key in self})
        return super().__getattribute__(name)
