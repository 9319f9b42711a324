"""Keep tables' gradients unsummed until `step`, which sums and applies them in one pass.

Nothing is lost by that: whoever reads a table's `.grad` meanwhile gets it built. So clipping, a
`GradScaler` and `nw.accumulate` see an ordinary gradient, and no table changes before `step`.
Sharded tables always leave their gradients so, as `RowSums`, which hold no tensor of the caller's.
"""

import functools
import weakref
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node

from netwright._private.torch.autograd import (
    after_backward,
    current_backward,
    has_gradient_hooks,
    will_run,
)
from netwright._private.torch.compiler import eager
from netwright._private.torch.dtensors import local_of, sharded_like
from netwright._private.torch.tensors import times_written
from netwright.embedding._bags import Table, Terms, present
from netwright.embedding._gradient import summed
from netwright.embedding._row_sums import Rows, RowSums
from netwright.errors import ArgumentError

Offer = tuple[Terms, dict[int, Tensor]]  # and the tables that they are for, by place


class Deferred:
    """What backward passes have left for an optimizer."""

    def __init__(self) -> None:
        self.seen: set[int] = set()  # the ids of the offers' tables, which outlast `drop`
        self._offers: list[Offer] = []
        self._writes = 0
        self._sums = RowSums()
        self._watched: list[Any] = []

    def keep(self, terms: Terms, tables: dict[int, Tensor]) -> None:
        self._offers.append((terms, tables))
        self._writes += _writes_to(terms)
        self.seen.update(map(id, tables.values()))
        self._watch(tables.values())

    def add(self, sums: RowSums) -> None:
        self._watch([table for table in sums if table not in self._sums])
        self._sums += sums

    def _watch(self, tables: Collection[Tensor]) -> None:
        self._watched += tables
        for table in tables:
            table.__class__ = watched(type(table))

    def drop(self) -> None:
        if self._watched:
            for table in self._watched:
                table.__class__ = table._netwright_saved_as
            self._watched = []
            self._offers = []
            self._writes = 0
            self._sums = RowSums()

    def take(self) -> tuple[list[Offer], RowSums]:
        taken = self._offers, self._sums
        is_changed = self._writes != sum([_writes_to(terms) for terms, _ in self._offers])
        self.drop()
        self.seen.clear()
        if is_changed:
            raise ArgumentError(
                "A table's ids, offsets or output gradient were changed in place after backward(), "
                "and in_backward=True reads them in step(). Change them after step()."
            )
        return taken

    def build(self) -> None:
        """Give the tables ordinary gradients after all."""
        add_gradients(*self.take())


owners: "weakref.WeakValueDictionary[int, Deferred]" = weakref.WeakValueDictionary()  # by table id
# Each lives in its backward pass's callback, so a pass that fails leaves nothing behind.
_passes: "weakref.WeakValueDictionary[int, _Pass]" = weakref.WeakValueDictionary()


def claims(
    node: Node, tables: Sequence[Tensor], settings: Sequence[Table], places: list[int]
) -> tuple[dict[Deferred, dict[int, Tensor]], list[int]]:
    """Return the tables whose gradients each optimizer takes, and the places that need theirs."""
    others = []
    accumulators = node.next_functions
    offers: dict[Deferred, dict[int, Tensor]] = defaultdict(dict)
    for place in places:
        table = tables[place]
        owner = owners.get(id(table))
        if owner is None or not settings[place].sparse or has_gradient_hooks(table):
            others.append(place)
            continue
        try:
            # If not, the pass is for other inputs, and autograd would drop this gradient.
            if will_run(accumulators[place][0]):
                offers[owner][place] = table
        except RuntimeError:  # `torch.autograd.grad` wants the gradient, and no step
            others.append(place)
    return offers, others


def defer(node: Node, tables: Sequence[Tensor], terms: Terms, places: list[int]) -> list[int]:
    """Keep the terms of the places whose optimizer asked for them. Return the others."""
    if not (owners and terms.values.is_cpu):
        return places
    offers, others = claims(node, tables, terms.tables.each, places)
    for owner, offered in offers.items():
        if owner.seen and not owner.seen.isdisjoint(map(id, offered.values())):
            raise ArgumentError(
                "A table got a second backward() before step(), and its optimizer has "
                "in_backward=True. Call step() after each backward(). To accumulate gradients "
                "or to skip steps, make the optimizer with in_backward=False."
            )
        if (current := _passes.get(current_backward())) is None:
            current = _passes[current_backward()] = _Pass()
            after_backward(current.finish)
        current.append((owner, terms, offered))
    return others


class _Pass(list[tuple[Deferred, Terms, dict[int, Tensor]]]):
    """The terms of one backward pass, each with an optimizer and its tables by place."""

    @eager
    def finish(self) -> None:
        """Tables with several uses get gradients, in autograd's order, and so take one step."""
        used = [id(table) for _, _, tables in self for table in tables.values()]
        is_seen = any(owner.seen.intersection(used) for owner, _, _ in self)  # by a nested pass
        if is_seen or len(set(used)) < len(used):
            add_gradients([(terms, tables) for _, terms, tables in self], {})
        else:
            for owner, terms, tables in self:
                owner.keep(terms, tables)


def add_gradients(offers: list[Offer], sums: dict[Tensor, Rows]) -> None:
    """Add to the tables' `.grad`, as a backward pass would."""
    totals = {table: rows.gradient() for table, rows in sums.items()}
    for terms, tables in offers:
        for table, gradient in zip(tables.values(), summed(terms, [*tables]), strict=True):
            totals[table] = totals[table] + gradient if table in totals else gradient
    for table, total in totals.items():
        if table.grad is not None:
            total = _plus(local_of(table.grad), total)
        table.grad = sharded_like(total, table) if table in sums else total


def _plus(one: Tensor, other: Tensor) -> Tensor:
    return other + one if one.is_sparse and not other.is_sparse else one + other


def _writes_to(terms: Terms) -> int:
    tensors = terms.values, *terms.ids, *present(terms.offsets), *present(terms.scales)
    return sum(map(times_written, tensors))


@functools.cache
def watched(kind: Any) -> Any:
    """Return the class that a table of this class has from `backward()` until `step()`."""

    def settled(table: Tensor) -> Tensor:
        if owner := owners.get(id(table)):
            owner.build()
        table.__class__ = kind  # also of a copy, or when the optimizer is gone
        return table

    grad = property(lambda t: settled(t).grad, lambda t, value: setattr(settled(t), "grad", value))
    members = {"grad": grad, "_netwright_saved_as": kind}
    return kind if hasattr(kind, "_netwright_saved_as") else type(kind.__name__, (kind,), members)
