"""Choose what an incremental checkpoint is written against. This is arithmetic only.

A chain is a full checkpoint and the differences on top of it. It may grow until applying them would
take about as long as reading the full one. Then it is shortened in the cheaper of two ways:

- *merge*: write the new checkpoint against an earlier file, with all the rows that changed since;
- *rebase*: rewrite the oldest kept checkpoint in full, so that everything before it can be pruned
  at once. Writing the newest in full instead would keep two chains on the disk for a while.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

# Sizes are in full checkpoints.
_MOST_ADDED = 1.05  # to the disk by a chain's differences
_MOST_STORED = 2.15  # just after a merge, while both chains are kept
_NEARLY_ALL = 0.8  # with this much changed, a file that stands alone is worth the rest
_NEARLY_FREE = 1.1  # a merge that adds no more than this factor is always made
_FEWEST_FILES = 12  # that a chain may have, however small the state
MOST_FILES = 128

# Time is counted in the bytes of a full checkpoint that could be read meanwhile.
_ANY_RESTORE = 4_000_000
_PER_BYTE = 0.75  # of differences
_SCATTERED = 0.5  # more for each byte of a small file
_MOST_SCATTERED = 300_000  # for a file


class Plan(NamedTuple):
    """Depths count from the newest file of the chain.

    Attributes:
        base: The depth of the file to write against, or None to write in full.
        rebase: The depth of the file to rewrite in full afterwards, if any.
    """

    base: int | None
    rebase: int | None = None


def plan(
    chain: Sequence[int],
    size: Callable[[int], int],
    *,
    full: int,
    opening: int,
    nearest: int,
    oldest_kept: int,
) -> Plan:
    """Plan the next save.

    Args:
        chain: The bytes of each file, from the newest to the full one.
        size: Gives the bytes of the new checkpoint against the file at a depth.
        full: Its bytes if it stands alone.
        opening: What it costs to open a file, as the bytes that could be read in that time.
        nearest: The first depth to consider: 1 if the newest file is being replaced.
        oldest_kept: The depth of the oldest file that is kept for its own sake, or -1.
    """
    if nearest >= len(chain) or size(nearest) >= _NEARLY_ALL * full:
        return Plan(None)
    allowed = full + _ANY_RESTORE
    opening = min(opening, allowed // (2 * _FEWEST_FILES))

    def load(base: int, root: int = len(chain) - 1) -> float:
        """Return how near the new chain would be to its tightest limit, which is at 1."""
        sizes = [size(base), *chain[base:root]]
        time = sum(opening + _PER_BYTE * n + min(_SCATTERED * n, _MOST_SCATTERED) for n in sizes)
        return max(time / allowed, sum(sizes) / (_MOST_ADDED * full), len(sizes) / MOST_FILES)

    base = nearest
    while base + 1 < len(chain) and size(base + 1) <= _NEARLY_FREE * size(nearest):
        base += 1
    if load(base) <= 1:
        return Plan(base)

    # Each way out is judged by the room that it makes for each byte that it writes.
    before = load(nearest)
    best = Plan(None)
    gain = before / full
    room = 0.0
    if nearest <= oldest_kept < len(chain) - 1 and before < 2 and load(nearest, oldest_kept) < 0.7:
        best = Plan(nearest, oldest_kept)
        # A rebase right after a merge would free nothing, while the files merged away are kept.
        room = 3 * load(nearest, nearest)
    for deeper in range(base + 1, len(chain)):
        if sum(chain) + size(deeper) > _MOST_STORED * full or size(deeper) >= _NEARLY_ALL * full:
            break
        own = (before - load(deeper)) / max(1, size(deeper))
        if own > gain and load(deeper) <= 1 - room:
            best = Plan(deeper)
            gain = own
    return best
