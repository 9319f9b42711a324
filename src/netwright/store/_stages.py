"""Join the state dicts of ranks that each hold some of a model, as pipeline stages do."""

import itertools
from collections.abc import Hashable, Iterator
from typing import Any

from netwright.store._shards import Part


def joined(index: Part, key: Hashable) -> Any:
    """Return an item with every stage's part of an entry, or None if it is not in such parts.

    Stages that use one name for different values have no common state dict.
    """
    names = index.mapping(index.items.get(key)) or {}
    stages = [set(names)]
    added: dict[Hashable, Any] = {}
    for item in _of_each_rank(index, key):
        own = index.mapping(item) or {}
        if own.keys() in stages or own.keys() <= names.keys() or not index.tensors(item):
            continue
        stages.append(set(own))
        # A tuple stands for rank 0's tensor.
        new = {k: v for k, v in own.items() if k not in names or index.type_of(v) != "tuple"}
        if any(name in names or name in added for name in new):
            return None
        added |= new
    return index.extended(index.items[key], added) if names and added else None


def _of_each_rank(index: Part, key: Hashable) -> Iterator[Any]:
    """Yield an entry's item for each rank after the first that stored one of its own."""
    for rank in itertools.count(1):
        part = index.mapping(index.items.get(f"netwright.rank.{rank}"))
        if part is None:
            return
        states = index.mapping(part.get("state")) or {}
        if key in states:
            yield states[key]
