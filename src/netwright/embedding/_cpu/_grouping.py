"""List each row's tokens in their order, on a CPU. Both strategies give the same list.

`direct` counts tokens in a table with a slot for every row. `sorted` is a radix sort, whose cost
does not depend on the number of rows. The first is the second with a single, wide digit.
"""

from netwright.embedding._cpu._jit import part
from netwright.embedding._cpu._simd import clear, integers
from netwright.embedding._cpu._sources import Source, end_of_bag

_WIDEST_DIGIT = 11  # bits: the counters then stay in the first-level cache
# `direct` wins up to about this many rows a token; benchmarks/embedding.py shows the crossing.
_ROWS_PER_TOKEN = 1


def digits(size: int, tokens: int, strategy: str = "auto") -> tuple[int, int]:
    """Return how many passes the strategy takes over the tokens, and how many bits in each."""
    bits = (size - 1).bit_length() or 1
    if strategy == "direct" or (strategy == "auto" and size <= _ROWS_PER_TOKEN * tokens):
        return 1, bits
    passes = -(-bits // max(4, min(_WIDEST_DIGIT, tokens.bit_length())))
    return passes, -(-bits // passes)


def scratch_bytes(tokens: int, passes: int, bits: int) -> int:
    """Return the room that `group` needs."""
    return 8 * (4 * tokens + 1 + (1 << bits) * min(passes, 2))


@part
def lists(scratch: int, tokens: int) -> tuple[int, int, int, int]:
    """Return the addresses of `order`, `rows`, `starts` and `bags`, which `group` fills.

    Row `rows[g]` has `order[starts[g] : starts[g + 1]]`, and rows ascend. `order` holds the bag
    of each token. If there are scales it holds the token itself, whose bag is `bags[token]`.
    """
    return scratch, scratch + 8 * tokens, scratch + 16 * tokens, scratch + 24 * tokens + 8


@part
def group(source: Source, batch: int, passes: int, bits: int, scratch: int) -> int:
    """Fill `lists`, and return the number of rows, or -1 for an id or offset out of range."""
    tokens = source.tokens
    size = source.size
    skipped = source.skipped
    at_order, at_rows, at_starts, at_bags = lists(scratch, tokens)
    order = integers(at_order)
    rows = integers(at_rows)
    starts = integers(at_starts)
    ids = integers(source.ids)
    bags = integers(at_bags)
    # Each key is a row above a place in `values`, so that no pass has to look an id up.
    shift = 0
    while (tokens | batch) >> shift:
        shift += 1
    keys, moved = (rows, order) if passes % 2 else (order, rows)
    # Each pass counts the digits that the next one sorts by.
    mask = (1 << bits) - 1
    at_counts = at_bags + 8 * tokens
    used = size if size <= mask else mask + 1
    counts = integers(at_counts)
    at_next = at_counts + 8 * used
    clear(at_counts, at_next, False)
    kept = stop = 0
    if end_of_bag(source, batch, -1):
        return -1
    for bag in range(batch):
        start = stop
        stop = end_of_bag(source, batch, bag)
        if not start <= stop <= tokens:
            return -1
        for token in range(start, stop):
            row = ids[token]
            if not 0 <= row < size:
                return -1
            if source.scales:
                bags[token] = bag
            keys[kept] = row << shift | (token if source.scales else bag)
            counts[row & mask] += row != skipped
            kept += row != skipped

    for digit in range(passes):
        counts = integers(at_counts)
        next_counts = integers(at_next)
        low = shift + digit * bits
        end = 0
        is_last = digit + 1 == passes
        for value in range(used):
            end += counts[value]
            counts[value] = end - counts[value]
        if not is_last:
            clear(at_next, at_next + 8 * used, False)
        for place in range(kept):
            key = keys[place]
            slot = counts[(key >> low) & mask]
            moved[slot] = key
            counts[(key >> low) & mask] = slot + 1
            if not is_last:
                next_counts[(key >> low >> bits) & mask] += 1
        keys, moved = moved, keys
        at_counts, at_next = at_next, at_counts

    groups = 0
    last = -1
    for place in range(kept):
        # No branch: whether a row is new cannot be predicted.
        key = order[place]
        order[place] = key & ((1 << shift) - 1)
        rows[groups] = key >> shift
        starts[groups] = place
        groups += key >> shift != last
        last = key >> shift
    starts[groups] = kept
    return groups
