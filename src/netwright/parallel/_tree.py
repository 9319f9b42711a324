"""Sum the micro-batches of a step in an order that depends on their number alone.

The order is a binary tree. A node is a range of micro-batches, and its sum is that of its halves.
Addition commutes, so it does not matter who computes a node, or when.

>>> nodes_within(12, range(4, 8))
[range(4, 5), range(5, 6), range(6, 8)]
"""

import functools
from collections.abc import Callable
from typing import Generic, TypeVar

from torch import Tensor

from netwright._private.torch.tensors import add_each

Sum = TypeVar("Sum")
Gradients = dict[int, Tensor]
"""By a parameter's position in the model. A sparse one is coalesced."""


def _halves(node: range) -> tuple[range, range]:
    middle = (len(node) + 1) // 2
    return node[:middle], node[middle:]


@functools.cache
def nodes_within(size: int, numbers: range) -> list[range]:
    """Return the fewest nodes that make up some micro-batches of a step of `size`, in order."""

    def search(node: range) -> list[range]:
        if node.stop <= numbers.start or node.start >= numbers.stop:
            return []
        if node.start in numbers and node[-1] in numbers:
            return [node]
        return [found for half in _halves(node) for found in search(half)]

    return search(range(size))


@functools.cache
def _sibling(size: int, node: range) -> range | None:
    sibling = None
    found = range(size)
    while found != node:
        left, right = _halves(found)
        found, sibling = (left, right) if node.start in left else (right, left)
    return sibling


class TreeSum(Generic[Sum]):
    """Takes nodes in any order, and joins two as soon as they are siblings.

    Given consecutive micro-batches, it holds a number of sums that is logarithmic in theirs.
    """

    def __init__(self, size: int, join: Callable[[Sum, Sum], Sum]) -> None:
        self._size = size
        self._join = join
        self.sums: dict[range, Sum] = {}

    def add(self, node: range, term: Sum) -> None:
        """The term is used up."""
        while (sibling := _sibling(self._size, node)) in self.sums:
            assert sibling is not None
            term = self._join(self.sums.pop(sibling), term)
            node = range(min(node.start, sibling.start), max(node.stop, sibling.stop))
        self.sums[node] = term

    def total(self) -> Sum:
        return self.sums.pop(range(self._size))


def add_into(total: Gradients, terms: Gradients) -> Gradients:
    """Add `terms` to `total`, in place where it can be done. Both are used up."""
    targets = []
    addends = []
    for key, term in terms.items():
        target = total.setdefault(key, term)
        if target is term:
            continue
        if target.is_sparse:
            total[key] = (term + target).coalesce() if term.is_sparse else term.add_(target)
        else:
            targets.append(target)
            addends.append(term)
    if targets:
        add_each(targets, addends)
    return total


def as_leaf(gradient: Tensor) -> Tensor:
    """Return one micro-batch's gradient in the form that the sums need."""
    if not gradient.is_sparse:
        return gradient
    gradient = gradient.coalesce()
    # Sparse sums turn -0.0 into 0.0, and a row may pass through one on some ranks only.
    gradient.values().add_(0.0)
    return gradient
