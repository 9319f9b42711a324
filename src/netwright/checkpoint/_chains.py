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
_BUDGET = 0.95  # for a chain's differences, with what each file costs to open
_MOST_STORED = 2.15
_NEARLY_ALL = 0.8  # with this much changed, a file that stands alone is worth the rest
_NEARLY_FREE = 1.1  # a merge that adds no more than this factor is always made
_FEWEST_FILES, _MOST_FILES = 12, 128  # that the budget allows, however small or large the state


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
    oldest_kept: int | None,
) -> Plan:
    """Plan the next save.

    Args:
        chain: The bytes of each file, from the newest to the full one.
        size: Gives the bytes of the new checkpoint against the file at a depth.
        full: Its bytes if it stands alone.
        opening: What it costs to open a file, as the bytes that could be read in that time.
        nearest: The first depth to consider: 1 if the newest file is being replaced.
        oldest_kept: The depth of the oldest file that is kept for its own sake, if pruning
            would remove those before it.
    """
    if nearest >= len(chain) or size(nearest) >= _NEARLY_ALL * full:
        return Plan(None)
    budget = _BUDGET * full
    opening = min(opening, int(budget / _FEWEST_FILES))

    def load(base: int, root: int = len(chain) - 1) -> float:
        """Return how much of the budget the new chain would take."""
        files = 1 + root - base
        weight = size(base) + sum(chain[base:root]) + opening * files
        return max(weight / budget, files / _MOST_FILES)

    base = nearest
    while base + 1 < len(chain) and size(base + 1) <= _NEARLY_FREE * size(nearest):
        base += 1
    if load(base) <= 1:
        return Plan(base)

    # Each way out is judged by the room that it makes for each byte that it writes.
    before = load(nearest)
    best, gain = Plan(None), before / full
    is_rebasable = oldest_kept is not None and nearest <= oldest_kept < len(chain) - 1
    if oldest_kept is not None and is_rebasable and before < 2 and load(nearest, oldest_kept) < 0.7:
        best = Plan(nearest, oldest_kept)
    for deeper in range(base + 1, len(chain)):
        if sum(chain) + size(deeper) > _MOST_STORED * full or size(deeper) >= _NEARLY_ALL * full:
            break
        if load(deeper) <= 1 and (own := (before - load(deeper)) / max(1, size(deeper))) > gain:
            best, gain = Plan(deeper), own
    return best
