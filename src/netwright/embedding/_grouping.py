"""List each row's tokens in their order, on a CPU. Both strategies give the same list.

`direct` counts tokens in a table with a slot for every row. `sorted` is a radix sort, whose cost
does not depend on the number of rows. The first is the second with a single, wide digit.
"""

from typing import NamedTuple

from netwright.embedding._jit import kernel, part
from netwright.embedding._lanes import clear, integers

_WIDEST_DIGIT = 11  # bits: the counters then stay in the first-level cache
# `direct` wins up to about this many rows a token; benchmarks/embedding.py shows the crossing.
_ROWS_PER_TOKEN = 1


class Source(NamedTuple):
    """A table's part of `Terms`, with addresses for tensors and 0 for None."""

    values: int
    pitch: int
    batch: int
    ids: int
    tokens: int
    offsets: int
    scales: int
    winners: int
    size: int
    mode: int
    skipped: int


def digits(size: int, tokens: int, strategy: str) -> tuple[int, int]:
    """Return how many passes the strategy takes over the tokens, and how many bits in each."""
    bits = (size - 1).bit_length() or 1
    if strategy == "direct" or (strategy == "auto" and size <= _ROWS_PER_TOKEN * tokens):
        return 1, bits
    passes = -(-bits // max(4, min(_WIDEST_DIGIT, tokens.bit_length())))
    return passes, -(-bits // passes)


def scratch_bytes(tokens: int, bits: int) -> int:
    """Return the room that `group` needs."""
    return 8 * (4 * tokens + 1 + (1 << bits))


@part
def lists(scratch: int, tokens: int) -> tuple[int, int, int, int]:
    """Return the addresses of `order`, `rows`, `starts` and `bags`, which `group` fills.

    Row `rows[g]` has `order[starts[g] : starts[g + 1]]`, and rows ascend. `order` holds the bag
    of each token. If there are scales it holds the token itself, whose bag is `bags[token]`.
    """
    return scratch, scratch + 8 * tokens, scratch + 16 * tokens, scratch + 24 * tokens + 8


@part
def group(source: Source, passes: int, bits: int, scratch: int) -> int:
    """Fill `lists`, and return the number of rows, or -1 for an id or offset out of range."""
    tokens, size = source.tokens, source.size
    at_order, at_rows, at_starts, at_bags = lists(scratch, tokens)
    order, rows, starts = integers(at_order), integers(at_rows), integers(at_starts)
    ids, offsets, bags = integers(source.ids), integers(source.offsets), integers(at_bags)
    # Each key is a row above a place in `values`, so that no pass has to look an id up.
    shift = 0
    while max(tokens, source.batch) >> shift:
        shift += 1
    keys, moved = (rows, order) if passes % 2 else (order, rows)
    kept = stop = 0
    batch, skipped, is_scaled = source.batch, source.skipped, source.scales != 0
    length = tokens // max(batch, 1)
    for bag in range(batch):
        start, stop = stop, stop + length
        if source.offsets:
            stop = offsets[bag + 1] if bag + 1 < batch else tokens
        if not start <= stop <= tokens:
            return -1
        for token in range(start, stop):
            row = ids[token]
            if not 0 <= row < size:
                return -1
            if is_scaled:
                bags[token] = bag
            keys[kept] = row << shift | (token if is_scaled else bag)
            kept += row != skipped

    at_counts, mask, used = at_bags + 8 * tokens, (1 << bits) - 1, min(size, 1 << bits)
    counts = integers(at_counts)
    for digit in range(passes):
        low, end = shift + digit * bits, 0
        clear(at_counts, at_counts + 8 * used, False)
        for place in range(kept):
            counts[(keys[place] >> low) & mask] += 1
        for value in range(used):
            counts[value], end = end, end + counts[value]
        for place in range(kept):
            key = keys[place]
            slot = counts[(key >> low) & mask]
            moved[slot], counts[(key >> low) & mask] = key, slot + 1
        keys, moved = moved, keys

    groups, last = 0, -1
    for place in range(kept):
        # No branch: whether a row is new cannot be predicted.
        key = order[place]
        order[place], rows[groups], starts[groups] = key & ((1 << shift) - 1), key >> shift, place
        groups += key >> shift != last
        last = key >> shift
    starts[groups] = kept
    return groups


@kernel
def is_ascending(address: int, count: int, size: int) -> bool:
    """Say whether `count` int64 rows are distinct, in order and inside a table of `size` rows."""
    rows, last, ascends = integers(address), -1, True
    for place in range(count):
        ascends &= rows[place] > last
        last = rows[place]
    return ascends and last < size
