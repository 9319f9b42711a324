"""Refuse object graphs that would hang or crash Python while they are built or freed.

Sharing lets a few hundred bytes describe a tuple that takes years to hash, and nesting overflows
the C stack. Saving applies the same limits as loading, so what saves still loads.
"""

import math
import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from netwright.archive._file._container import Entry
from netwright.archive._file._layout import Block
from netwright.archive._table import (
    ARRAY_TAGS,
    MAPPINGS,
    RECORDS,
    RESERVED_PREFIXES,
    Item,
    Node,
    children_first,
    references,
)
from netwright.archive._types._registry import BY_NAME, Branch

_DEEPEST_KEY = 5000
_MOST_HASHED = 100_000_000  # items, over all keys: under a second
_MOST_PARTS = 1_000_000  # beyond what the table's own length accounts for
_DEEPEST_PARTS = 100
# Python frees these by recursion, which its other containers avoid.
_FREED_RECURSIVELY = frozenset({"slice", "deque", "numpy.objects"})
_DEEPEST_FREED = 500
_NAMESPACES = frozenset({"Namespace", "SimpleNamespace"})
_CONTAINERS = {*MAPPINGS, *_NAMESPACES, *_FREED_RECURSIVELY, "list", "tuple", "set", "frozenset"}
_ENDLESS = 1 << 62

Entries = Sequence[Entry | Block]  # in a file, or to write


class LimitError(Exception):
    """`node` is past a limit."""

    def __init__(self, node: int, cause: str) -> None:
        super().__init__(f"{cause}, which is past an archive's limits. Store it in a flatter form.")
        self.node = node


def check_limits(nodes: Sequence[Node], entries: Entries) -> None:
    """Raise `LimitError` unless the nodes take time and memory in proportion to their size."""
    tags = set(map(operator.itemgetter(0), nodes))
    if freed := tags & _FREED_RECURSIVELY:
        sizes = _Sizes(nodes, freed, lambda _: 1)
        for index in _tagged(nodes, freed):
            if sizes.of(index)[1] > _DEEPEST_FREED:
                raise LimitError(index, f"it is nested more than {_DEEPEST_FREED} deep")
    _check_keys(nodes, entries, tags)
    _check_records(nodes, entries, tags)


def _check_keys(nodes: Sequence[Node], entries: Entries, tags: set[str]) -> None:
    def is_hashed(tag: str) -> bool:
        codec = BY_NAME.get(tag.partition("@")[0])
        return tag in RECORDS or (isinstance(codec, Branch) and codec.hashes_items)

    through = set(filter(is_hashed, tags))
    if not through and "int" not in tags:
        return
    # Of leaves, only long integers are hashed anew each time.
    sizes = _Sizes(nodes, through, lambda n: _length(n, entries) // 16 if n[0] == "int" else 1)
    total = 0
    for index in _tagged(nodes, {*MAPPINGS, "set", "frozenset", *_NAMESPACES}):
        for key in hashed_items(nodes[index]):
            if type(key) is list:
                weight, depth = sizes.of(key[0])
                if depth > _DEEPEST_KEY:
                    raise LimitError(index, f"it has a key nested more than {_DEEPEST_KEY:,} deep")
                if (total := total + weight) > _MOST_HASHED + 20 * sizes.walked:
                    raise LimitError(index, f"its keys expand to over {_MOST_HASHED:,} items")


def _check_records(nodes: Sequence[Node], entries: Entries, tags: set[str]) -> None:
    """Built-in types hand their parts to NumPy and torch, which walk them as trees."""
    records = {t for t in tags if t in RECORDS or t.startswith(RESERVED_PREFIXES)}
    if not (records := records - ARRAY_TAGS - _FREED_RECURSIVELY):
        return

    def weigh(node: Node) -> int:
        body = node[1]
        elements = math.prod(body.get("shape", ())) if isinstance(body, dict) else 0
        return 1 + max(_length(node, entries), elements) // 256

    built_in = {tag for tag in tags if tag in records or tag in _CONTAINERS}
    sizes = _Sizes(nodes, built_in, weigh, cycle=_ENDLESS)
    total = 0
    allowed = _MOST_PARTS + sum(entry.size for entry in entries) // 64
    for index in _tagged(nodes, records):
        weight, depth = sizes.of(index)
        if depth > _DEEPEST_PARTS or (total := total + weight) > allowed + 20 * sizes.walked:
            raise LimitError(index, "its parts repeat or nest far more than its type needs")


def hashed_items(node: Node) -> Sequence[Item]:
    """Return the keys of a mapping or a namespace, or the members of a set."""
    tag, body = node
    if not isinstance(body, list):
        return ()
    if tag in ("set", "frozenset"):
        return body
    return body[MAPPINGS.get(tag, 0) :: 2] if tag in MAPPINGS or tag in _NAMESPACES else ()


def _tagged(nodes: Sequence[Node], tags: Collection[str]) -> list[int]:
    return [index for index, node in enumerate(nodes) if node[0] in tags]


def _length(node: Node, entries: Entries) -> int:
    body = node[1]
    if not isinstance(body, dict):
        return len(body)
    return entries[body["data"]].size if "data" in body else len(body["hex"])


@dataclass
class _Sizes:
    """How large and how deep a node would be as a tree, looking only through some tags."""

    nodes: Sequence[Node]
    through: Collection[str]  # the tags of the branches to look into
    weigh: Callable[[Node], int]  # gives the size of any other node
    cycle: int = 1  # the size of a reference to a node further up
    walked: int = 0  # items, each counted once
    _known: dict[int, tuple[int, int]] = field(default_factory=dict)

    def of(self, start: int) -> tuple[int, int]:
        for index in children_first(self.nodes, [start], self._enter):
            node = self.nodes[index]
            below = [self._known[child] for child in references(node)]
            size = 1 + len(node[1]) + sum(size for size, _ in below)
            depth = 1 + max((depth for _, depth in below), default=0)
            self._known[index] = min(size, _ENDLESS), depth
        return self._known[start]

    def _enter(self, index: int) -> bool:
        if index in self._known:
            return False
        tag, body = node = self.nodes[index]
        if is_entered := tag in self.through and type(body) is list:
            self.walked += len(body)
        self._known[index] = self.cycle if is_entered else self.weigh(node), 0
        return is_entered
