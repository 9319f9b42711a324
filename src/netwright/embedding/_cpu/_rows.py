"""Kernels for listed rows of many tables: to check the lists, fill them from tables or add them."""

from array import array
from typing import NamedTuple

import torch

from netwright.embedding._cpu._jit import TAGS, Tag, kernel, packer, part, spread, unpack
from netwright.embedding._cpu._simd import floats, integers, load, prefetch, store, stream, zeros
from netwright.embedding._cpu._vector_ir import LANES

_SINGLE = TAGS[torch.float32]


class Listed(NamedTuple):
    """The addresses of `length` int64 ids and of a row of values for each, in a table of `size`."""

    ids: int
    values: int
    length: int
    size: int
    width: int


pack_listed = packer(Listed)


@kernel
def are_coalesced(lists: bytes, count: int) -> bool:
    """Say whether the ids of each `Listed` are distinct, in order and inside its table."""
    are = True
    for place in range(count):
        listed = unpack(Listed, lists, place)
        ids = integers(listed.ids)
        are &= not listed.length or (ids[0] >= 0 and ids[listed.length - 1] < listed.size)
        for g in range(1, listed.length):
            are &= ids[g - 1] < ids[g]
    return are


@kernel
def gather_all(threads: int, args: tuple[int, bytes, "array[int]", bool]) -> bool:
    """Fill each `Listed` from the float32 table at its address. Say whether all ids are valid."""
    are_valid: bool = spread(_gather_share, threads, args[0], args)
    return are_valid


@part
def _gather_share(
    share: int, thread: int, shares: int, lists: bytes, tables: "array[int]", past_cache: bool
) -> bool:
    for place in range(len(tables)):
        at_ids, at_values, length, size, width = unpack(Listed, lists, place)
        ids = integers(at_ids)
        out = floats(at_values, _SINGLE)
        table = floats(tables[place], out)
        ahead = 1 + 1024 // width
        stop = length * (share + 1) // shares
        for g in range(length * share // shares, stop):
            row = ids[g]
            if not 0 <= row < size:
                return False
            later = ids[g + ahead if g + ahead < stop else g]
            for column in range(0, width, LANES):
                prefetch(table, later * width + column, 1, zeros(out, 1))
                lanes = load(table, row * width + column, width - column, zeros(out, LANES))
                stream(out, g * width + column, width - column, lanes, past_cache)
    return True


@kernel
def add_pairs(pairs: bytes, lengths: "array[int]", at_ids: int, at_values: int, tag: Tag) -> None:
    """Write the sums of pairs of coalesced `Listed` one after another, and note their lengths."""
    out = floats(at_values, tag)
    zero = zeros(tag, LANES)
    done = at = 0
    for place in range(len(lengths)):
        one = unpack(Listed, pairs, 2 * place)
        other = unpack(Listed, pairs, 2 * place + 1)
        width = one.width
        i = j = 0
        while i < one.length or j < other.length:
            first = integers(one.ids)[i] if i < one.length else one.size
            second = integers(other.ids)[j] if j < other.length else one.size
            for column in range(0, width, LANES):
                left = width - column
                total = zero
                if first <= second:
                    total += load(floats(one.values, tag), i * width + column, left, zero)
                if second <= first:
                    total += load(floats(other.values, tag), j * width + column, left, zero)
                store(out, at + column, left, total)
            integers(at_ids)[done] = first if first < second else second
            i += first <= second
            j += second <= first
            lengths[place] += 1
            done += 1
            at += width
