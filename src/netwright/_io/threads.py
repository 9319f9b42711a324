"""Share out reading, copying and hashing among threads."""

import os
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

_LARGE = 1 << 20  # bytes


def in_threads(work: Callable[[T], object], jobs: Collection[tuple[T, int]]) -> None:
    """Do jobs, each with its size. Small ones hold the interpreter's lock, and gain nothing."""
    large = [job for job, size in jobs if size >= _LARGE]
    if len(large) < 2:
        for job, _ in jobs:
            work(job)
        return
    with ThreadPoolExecutor(min(8, 2 * (os.cpu_count() or 1))) as pool:
        results = pool.map(work, large)
        for job, size in jobs:
            if size < _LARGE:
                work(job)
        list(results)
