"""Compare two archives bit for bit, a few million elements at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from netwright.archive._file._memory import memory_at, opaque, slabs
from netwright.archive._inspect import Inspector
from netwright.archive._table import SHARDED, Item, spell

_COMPARED = 1 << 22  # elements at a time
_MOST_REPEATS = 1 << 28  # elements that overlapping windows may add
_WIDE: dict[str, type] = {"c": complex, "i": np.longdouble, "u": np.longdouble}


class Difference(NamedTuple):
    path: str
    what: str
    largest: float | None = None  # between two numbers in the same place


def differences(
    a: Inspector, left: Item, b: Inspector, right: Item, key: str | None = None
) -> Iterator[Difference]:
    """Yield the places where items of two archives differ, in the order of the first.

    Two dicts that were under a `key` are compared by their entries, whatever their classes.
    """
    seen = set()
    steps: list[str] = []
    stack = [(0, "" if key is None else f'["{key}"]', left, right)]
    while stack:
        depth, label, left, right = stack.pop()
        steps[depth:] = [label]
        if type(left) is list and type(right) is list:
            if (left[0], right[0]) in seen:
                continue
            seen.add((left[0], right[0]))
        ours = a.children(left)
        theirs = b.children(right)
        types = [t.replace(SHARDED, "torch.Tensor") for t in (a.type_of(left), b.type_of(right))]
        if key is not None and not depth and a.mapping(left) and b.mapping(right):
            for children in ours or {}, theirs or {}:
                children.pop(".__dict__", None)
        elif types[0] != types[1] or (ours is None) != (theirs is None):
            yield Difference(spell(steps), f"type {types[0]} against {types[1]}")
        if ours is not None and theirs is not None:
            for side, own, other in ("first", ours, theirs), ("second", theirs, ours):
                only = (step for step in own if step not in other)
                yield from (Difference(spell([*steps, k]), f"only in the {side}") for k in only)
            common = [step for step in ours if step in theirs]
            stack.extend((depth + 1, s, ours[s], theirs[s]) for s in reversed(common))
        elif ours is None and theirs is None:
            if found := _leaf_difference(a, left, b, right):
                yield Difference(spell(steps), *found)
            if a.attributes(left) or b.attributes(right):
                stack.append((depth + 1, ".__dict__", a.attributes(left), b.attributes(right)))


def _leaf_difference(
    a: Inspector, left: Item, b: Inspector, right: Item
) -> tuple[str, float | None] | None:
    ours = a.facts(left)
    theirs = b.facts(right)
    for key in ("dtype", "shape", "value", "hex", "requires_grad"):
        x = ours.get(key)
        y = theirs.get(key)
        if repr(x) != repr(y):
            what = f"{x!r:.60} against {y!r:.60}"
            if key == "value" and _is_number(x) and _is_number(y):
                return what, abs(x - y)  # type: ignore[operator]
            return f"{key} {what}", None
    first = a.data(left)
    second = b.data(right)
    if first is None or second is None:
        return None
    if first.shape != second.shape or first.dtype != second.dtype:
        return f"{first.nbytes:,} bytes against {second.nbytes:,}", None
    if not first.nbytes:
        return None
    # An axis along which both only repeat themselves is compared once.
    pairs = zip(first.strides, second.strides, strict=True)
    core = (*(slice(None if any(strides) else 1) for strides in pairs), ...)
    size = first.size
    first = first[core]
    second = second[core]
    if first.size > _MOST_REPEATS + len(_span(first)) + len(_span(second)):
        is_same = first.strides == second.strides and _span(first) == _span(second)
        return None if is_same else ("its memory differs, in too many elements to count", None)
    count, largest = _compare(first, second)
    if not count:
        return None
    what = f"{count * (size // first.size):,} of {size:,} elements differ"
    if "dtype" not in ours or largest is None:
        return what, None
    return f"{what}, by up to {largest:.3g}", largest


def _is_number(value: object) -> bool:
    return isinstance(value, float) or (isinstance(value, int) and value.bit_length() <= 64)


def _span(array: np.ndarray) -> memoryview:
    start, stop = byte_bounds(array)
    return memory_at(start, stop - start)


def _compare(first: np.ndarray, second: np.ndarray) -> tuple[int, float | None]:
    """Count the elements whose bits differ, and find the largest distance between numbers."""
    count = 0
    largest = None
    bits = opaque(first.itemsize)
    wide = _WIDE.get(first.dtype.kind, float)
    for x, y in zip(slabs(first, _COMPARED), slabs(second, _COMPARED), strict=True):
        differ = x.view(bits) != y.view(bits)
        count += int(differ.sum())
        if differ.any() and np.can_cast(x.dtype, np.complex128):
            with np.errstate(invalid="ignore", over="ignore"):
                gaps = np.abs(x[differ].astype(wide) - y[differ].astype(wide))
            largest = max(largest or 0.0, float(np.where(np.isnan(gaps), np.inf, gaps).max()))
    return count, largest
