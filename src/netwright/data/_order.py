"""Random orders that can be entered at any position.

Every value here is part of the stored format: a saved position means nothing under another
order. So they come from BLAKE2 and integer arithmetic alone, never from NumPy's generators,
whose streams may change between versions.
"""

import hashlib
import struct

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
Bits = NDArray[np.uint64]
Key = tuple[object, ...]  # integers and words, for `derive_keys`

MAX_SIZE = 2**60
# A Feistel network on a few bits reaches only some orders, so small sets are sorted instead.
_LARGEST_SORTED = 4096
_SWAP_ROUNDS = 20  # a value stays untouched, or two stay neighbours, once in a million


def derive_keys(*parts: object) -> tuple[int, ...]:
    """Hash integers and words into eight independent 64-bit keys."""
    digest = hashlib.blake2b(" ".join(map(str, parts)).encode()).digest()
    return struct.unpack("<8Q", digest)


def random_bits(keys: tuple[int, ...], positions: Indices | Bits) -> Bits:
    """Return 64 random bits for each position. Distinct positions never get the same bits."""
    bits = positions.astype(np.uint64)
    for key in keys[:2]:
        bits += np.uint64(key)
        _mix(bits)
    return bits


def _mix(bits: Bits) -> Bits:
    """Apply SplitMix64's finaliser in place. Each of its steps is a bijection."""
    bits ^= bits >> 30
    bits *= np.uint64(0xBF58476D1CE4E5B9)
    bits ^= bits >> 27
    bits *= np.uint64(0x94D049BB133111EB)
    bits ^= bits >> 31
    return bits


def permute(keys: tuple[int, ...], size: int, positions: Indices) -> Indices:
    """Return what stands at `positions` in the permutation of `range(size)` that `keys` pick."""
    if size <= _LARGEST_SORTED:
        order = np.argsort(random_bits(keys, np.arange(size, dtype=np.int64)))
        return order[positions].astype(np.int64)
    values = _feistel(keys, size, positions)
    # The network permutes a slightly larger range. Following a value's cycle until it is back
    # inside gives a permutation of exactly `size`.
    outside = np.flatnonzero(values >= size)
    while outside.size:
        values[outside] = _feistel(keys, size, values[outside])
        outside = outside[values[outside] >= size]
    return values


def permute_each(seeds: Bits, sizes: Indices, positions: Indices) -> Indices:
    """Like `permute`, but every position has a permutation of its own: a seed and a size.

    This is the swap-or-not shuffle. Each round pairs all values up, and swaps half the pairs.
    """
    values = positions
    seeds = seeds.copy()
    for _ in range(_SWAP_ROUNDS):
        seeds += np.uint64(0x9E3779B97F4A7C15)
        partners = (_mix(seeds) >> 1).view(np.int64) % sizes - values
        partners += sizes & (partners >> 63)
        coins = _mix(np.maximum(values, partners).view(np.uint64) + seeds).view(np.int64)
        values = values + ((partners - values) & (coins >> 63))
    return values


def _feistel(keys: tuple[int, ...], size: int, values: Indices) -> Indices:
    """Permute the smallest grid of `rows` by `2**bits` cells that holds `size` values."""
    bits = size.bit_length() // 2
    rows = ((size - 1) >> bits) + 1
    row = (values >> bits).astype(np.uint32)
    column = (values & (2**bits - 1)).astype(np.uint32)
    for row_key, column_key in zip(keys[::2], keys[1::2], strict=True):
        row += _scramble(column, row_key) >> 1
        row -= row // rows * rows  # NumPy vectorises division by a constant, but not `%`
        column ^= _scramble(row, column_key) >> (32 - bits)
    permuted: Indices = row.astype(np.int64) << bits | column
    return permuted


def _scramble(values: NDArray[np.uint32], key: int) -> NDArray[np.uint32]:
    mixed = values ^ np.uint32(key >> 32)
    mixed *= np.uint32(0x85EBCA6B)
    mixed ^= mixed >> 15
    mixed += np.uint32(key & 0xFFFFFFFF)
    mixed *= np.uint32(0xC2B2AE35)
    return mixed
