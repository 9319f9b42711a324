"""Large CPU tensors whose memory is used again once the last view of it has died.

The operating system faults in and zeroes fresh memory page by page, which takes several times as
long as computing a gradient. A recycled buffer holds whatever its last user left there, so a
kernel must write every element. At most `IDLE_LIMIT` bytes wait for reuse.
"""

import contextlib
import ctypes
import math
import mmap
import weakref
from collections import deque
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

IDLE_LIMIT = 2 << 30
LARGER_THAN_CACHE = 3 << 20  # more bytes than this are best written past a core's caches
_IDLE_COUNT = 64
_SMALLEST = 128 << 10  # the C allocator keeps and reuses anything smaller
_SMALLEST_HUGE = 4 << 20  # as for NumPy
_PAGE = 4096
_SIZE = attrgetter("size")
_NUMPY_TYPES: dict[torch.dtype, np.dtype[np.generic]] = {
    torch.int64: np.dtype(np.int64),
    torch.float64: np.dtype(np.float64),
    torch.float32: np.dtype(np.float32),
    torch.float16: np.dtype(np.float16),
    torch.bfloat16: np.dtype(np.int16),
}

Memory = NDArray[np.uint8]


class Block(NamedTuple):
    memory: memoryview
    address: int
    size: int


# Finalizers run on any thread, even in the middle of `take`, so a lock could deadlock. Instead
# every change is one atomic operation on the deque, and a block belongs to whoever removed it.
_idle: deque[Block] = deque(maxlen=_IDLE_COUNT)


def empty(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Return an uninitialised, contiguous CPU tensor that starts on a cache line."""
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALLEST:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return view(raw(size)[0], 0, shape, dtype)


def empty_like(like: torch.Tensor, size: int) -> torch.Tensor:
    """Return an uninitialised vector with the dtype and the device of `like`."""
    return empty((size,), like.dtype) if like.is_cpu else like.new_empty(size)


def raw(size: int) -> tuple[Memory, int]:
    """Return uninitialised bytes that start on a cache line, and their address."""
    block = take(size)
    # Its base is not an array, so every view of `memory` refers to `memory` itself.
    memory = np.frombuffer(block.memory, np.uint8)
    weakref.finalize(memory, give_back, block)
    return memory, block.address


def view(memory: Memory, offset: int, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Return a tensor over part of what `raw` gave. Its storage is that part alone."""
    tensor = torch.from_numpy(np.ndarray(shape, _NUMPY_TYPES[dtype], memory, offset))
    return tensor.view(dtype) if dtype is torch.bfloat16 else tensor


def prefer_huge_pages(table: torch.Tensor) -> torch.Tensor:
    """Ask Linux to back a tensor that is not written yet with huge pages, and return it.

    With small pages, nearly every row of a large table costs a walk of the page tables as well.
    """
    is_real = type(table) in (torch.Tensor, torch.nn.Parameter) and table.is_cpu
    if hasattr(mmap, "MADV_HUGEPAGE") and is_real and table.nbytes >= _SMALLEST_HUGE:
        skipped = -table.data_ptr() % mmap.PAGESIZE
        span = ctypes.c_void_p(table.data_ptr() + skipped), ctypes.c_size_t(table.nbytes - skipped)
        ctypes.CDLL(None).madvise(*span, mmap.MADV_HUGEPAGE)
    return table


def rounded_up(size: int) -> int:
    """Add at most an eighth, so that sizes which vary a little become the same."""
    return size + -size % (1 << max(size.bit_length() - 4, 0))


def take(size: int) -> Block:
    """Return a block of at least `size` bytes, which is the caller's until `give_back`."""
    capacity = rounded_up(size) if size > _SMALLEST else _SMALLEST
    for _ in range(len(_idle)):
        try:
            block = _idle.pop()
        except IndexError:
            break
        if capacity <= block.size <= capacity + capacity // 4:
            return block
        _idle.appendleft(block)
    fresh = np.empty(capacity + _PAGE, np.uint8)  # NumPy asks for huge pages
    start = -fresh.ctypes.data % _PAGE
    return Block(fresh[start : start + capacity].data, fresh.ctypes.data + start, capacity)


def give_back(block: Block) -> None:
    if block.size <= IDLE_LIMIT:
        _idle.append(block)
    while sum(map(_SIZE, tuple(_idle))) > IDLE_LIMIT:
        with contextlib.suppress(IndexError):
            _idle.popleft()
