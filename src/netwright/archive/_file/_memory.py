"""Decide which bytes to store for a set of arrays and tensors, so that sharing survives.

Each is stored as an ordinary safetensors entry where it can be. Those that overlap in memory
become views of one entry: of the member that covers the rest, or else of the bytes they span.
"""

import ctypes
import functools
import itertools
import math
import mmap
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from netwright.archive._file._layout import Block
from netwright.archive._table import Body
from netwright.archive._types._dtypes import CODE_OF_NAME, Dtype

Shape = tuple[int, ...]

_COPY_BYTES = 8 << 20  # rearranged at a time
_LARGEST_REPEATED = 1 << 20  # an expanded tensor up to this size is written out in full
_MOST_COMPARED = 128  # of interleaved views, to learn whether any two really overlap

_from_memory = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_libc = ctypes.CDLL(None) if sys.platform == "linux" else None
_MADV_POPULATE_WRITE = 23


def populate(memory: memoryview) -> None:
    """Take fresh memory's page faults in one call. They are most of the time of a load.

    Huge pages would cost less still, but four times more in a VM that gives memory back.
    """
    if _libc:
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        page = ctypes.c_void_p(address - address % mmap.PAGESIZE)
        _libc.madvise(page, ctypes.c_size_t(len(memory)), _MADV_POPULATE_WRITE)


def memory_at(address: int, size: int) -> memoryview:
    """View raw memory. Unlike `Tensor.numpy`, this does not stop a tensor from being resized."""
    view: memoryview = _from_memory(address, size, 0x200) if size else memoryview(bytearray())
    return view


@functools.lru_cache(maxsize=4096)
def dense_strides(shape: Shape, itemsize: int, order: Shape | None = None) -> Shape:
    """Return the strides of a gapless array whose axes lie in `order`, outermost first."""
    strides = [0] * len(shape)
    for axis in reversed(order or range(len(shape))):
        strides[axis] = itemsize
        itemsize *= max(shape[axis], 1)
    return tuple(strides)


def extent(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> tuple[int, int]:
    """Return the first byte that an array touches and the one after its last, from its start."""
    if 0 in shape:
        return 0, 0
    reach = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    low = sum(step for step in reach if step < 0)
    return low, sum(reach) - low + itemsize


class Geometry(NamedTuple):
    """Where an array's elements lie in an entry's memory, in bytes."""

    spec: object
    dtype: Dtype
    shape: Shape
    strides: Shape
    offset: int


@dataclass(eq=False)
class View:
    """An array or tensor to be stored. Planning completes `body`, its node in the table."""

    tag: str
    owner: object
    spec: object
    itemsize: int
    shape: Shape
    strides: Shape
    address: int
    body: Body
    attributes: dict[str, object] | None = None
    space: str = "host"  # what its addresses count in: the host's memory, or a device's buffer
    download: Callable[[int, int], np.ndarray] | None = None  # from a device's address range
    resolved: Callable[[], "View"] | None = None  # if its values are not those in memory
    index: int = 0  # of its node

    def __post_init__(self) -> None:
        self.size = math.prod(self.shape) * self.itemsize
        self.is_plain = self.strides == dense_strides(self.shape, self.itemsize)
        low, high = 0, self.size
        if not self.is_plain:
            low, high = extent(self.shape, self.strides, self.itemsize)
        self.start = self.address + low
        self.stop = self.address + high

    @property
    def order(self) -> Shape:
        """The axes from the outermost in memory, repeated ones first. Those of size 1 stay."""
        moving = [axis for axis, size in enumerate(self.shape) if size > 1]
        ranked = iter(sorted(moving, key=lambda axis: -abs(self.strides[axis]) or -math.inf))
        return tuple(next(ranked) if a in moving else a for a in range(len(self.shape)))

    @property
    def is_dense(self) -> bool:
        dense = dense_strides(self.shape, self.itemsize, self.order)
        return all(
            n == 1 or a == b for n, a, b in zip(self.shape, self.strides, dense, strict=True)
        )

    def memory(self, start: int, stop: int) -> memoryview:
        if self.download is not None:
            return self.download(start, stop).data
        return memory_at(start, stop - start)

    def elements(self, shape: Shape, memory: memoryview) -> np.ndarray:
        """View the elements as opaque values, in `memory` that stands for its extent."""
        offset = self.address - self.start
        return np.ndarray(shape, opaque(self.itemsize), memory, offset, self.strides)

    def chunks(self, shape: Shape) -> Iterator[memoryview]:
        """Yield the bytes of its corner of that shape, in row-major order."""
        memory = self.memory(self.start, self.stop)
        if self.is_plain or not self.size:
            yield memory
        else:
            for slab in slabs(self.elements(shape, memory), _COPY_BYTES // self.itemsize or 1):
                yield np.ascontiguousarray(slab).reshape(-1).view(np.uint8).data


def opaque(size: int) -> str:
    """Return the dtype in which NumPy moves and compares values of that many bytes fastest."""
    return f"u{size}" if size in (1, 2, 4, 8) else f"V{size}"


def slabs(array: np.ndarray, size: int) -> Iterator[np.ndarray]:
    """Yield an array's elements in row-major order, in views of at most `size` of them."""
    if array.size <= size:
        yield np.atleast_1d(array)
    elif rows := size * len(array) // array.size:
        yield from (array[start : start + rows] for start in range(0, len(array), rows))
    else:
        for row in array:
            yield from slabs(row, size)


class Planner:
    """Appends the entries that views need to `blocks`, named by `name_of(node index)`."""

    def __init__(self, blocks: list[Block], name_of: Callable[[int, str], str]) -> None:
        self._blocks = blocks
        self._name_of = name_of
        self.orders: dict[int, list[int]] = {}  # of entries whose memory is not row-major

    def store(self, views: list[View]) -> None:
        groups = _overlapping(views)
        for view in views:
            if "data" in view.body:
                continue
            if view.index in groups:
                self._store_together(groups[view.index])
            else:
                self._store_alone([view])

    def _store_together(self, group: list[View]) -> None:
        start = min(view.start for view in group)
        stop = max(view.stop for view in group)
        for base in group:
            covers = (base.start, base.stop) == (start, stop) and base.resolved is None
            if covers and base.is_dense and not any(_misaligned(view, start) for view in group):
                entry = self._add(base, base.shape)
                for view in group:
                    self._place(view, entry, view.strides, view.address - start)
                return
        twins: dict[object, list[View]] = {}
        for view in group:
            geometry = view.address, view.shape, view.strides, str(view.spec)
            twins.setdefault((geometry, view.resolved and view.index), []).append(view)
        if _any_share([same[0] for same in twins.values()]):
            self._store_span(group, start, stop)
        else:
            for same in twins.values():
                self._store_alone(same)

    def _store_alone(self, twins: list[View]) -> None:
        """Store only the elements of views that are all the same, and share with no other."""
        view = twins[0]
        if view.resolved is not None:
            del view.body["conj"], view.body["neg"]
            view = replace(view.resolved(), body=view.body, index=view.index)
            twins = [view]
        shape = view.shape
        strides = view.strides
        if not view.size:
            strides = dense_strides(shape, view.itemsize)
        elif not (view.is_plain or view.is_dense):
            core = tuple(size if stride else 1 for size, stride in zip(shape, strides, strict=True))
            if view.size > _LARGEST_REPEATED:
                shape = core
            if math.prod(core) * view.itemsize > view.stop - view.start:  # sliding windows
                self._store_span(twins, view.start, view.stop)
                return
            packed = dense_strides(shape, view.itemsize, view.order)
            strides = tuple(new if old else 0 for old, new in zip(strides, packed, strict=True))
        entry = self._add(view, shape)
        for twin in twins:
            self._place(twin, entry, strides, 0)

    def _store_span(self, group: list[View], start: int, stop: int) -> None:
        if any(_misaligned(view, start) for view in group):
            start -= start % 16
        name = self._name_of(group[0].index, "~memory")
        size = stop - start
        first = group[0]

        def chunks() -> list[memoryview]:
            return [first.memory(start, stop)]

        self._blocks.append(Block(name, "U8", (size,), size, chunks, first.download is None))
        for view in group:
            self._place(view, len(self._blocks) - 1, view.strides, view.address - start)

    def _add(self, view: View, shape: Shape) -> int:
        code = CODE_OF_NAME.get(view.spec) if isinstance(view.spec, str) else None
        entry = len(self._blocks)
        size = math.prod(shape) * view.itemsize
        stored = shape if code else (*shape, view.itemsize)
        chunks = functools.partial(view.chunks, shape)
        name = self._name_of(view.index, "")
        is_at_hand = view.is_plain and view.download is None
        self._blocks.append(Block(name, code or "U8", stored, size, chunks, is_at_hand))
        if not view.is_plain and size and (order := view.order) != tuple(range(len(shape))):
            self.orders[entry] = [*order] if code else [*order, len(order)]
        return entry

    def _place(self, view: View, entry: int, strides: Shape, offset: int) -> None:
        block = self._blocks[entry]
        body = view.body
        body["data"] = entry
        if not isinstance(view.spec, str) or CODE_OF_NAME.get(view.spec) != block.code:
            body["dtype"] = view.spec
        if view.shape != block.shape:
            body["shape"] = view.shape
        if strides != dense_strides(view.shape, view.itemsize):
            body["strides"] = strides
        if offset:
            body["offset"] = offset


def _misaligned(view: View, start: int) -> bool:
    return view.tag.startswith("torch.") and (view.address - start) % view.itemsize != 0


def _overlapping(views: list[View]) -> dict[int, list[View]]:
    """Return, by node index, the group of each view whose extent overlaps another's."""
    runs: list[list[View]] = []
    space = ""
    stop = 0
    for view in sorted((v for v in views if v.size), key=operator.attrgetter("space", "start")):
        if view.space != space or view.start >= stop:
            runs.append([])
            space = view.space
            stop = 0
        runs[-1].append(view)
        stop = max(stop, view.stop)
    groups = (sorted(run, key=lambda view: view.index) for run in runs if len(run) > 1)
    return {view.index: group for group in groups for view in group}


def _any_share(views: list[View]) -> bool:
    """Say whether two of the views may have a byte in common. No memory is read."""
    if len(views) > _MOST_COMPARED:
        return True
    arrays = [v.elements(v.shape, memory_at(v.start, v.stop - v.start)) for v in views]
    try:
        return any(np.shares_memory(a, b, 10_000) for a, b in itertools.combinations(arrays, 2))  # type: ignore[arg-type, unused-ignore]
    except np.exceptions.TooHardError:
        return True
