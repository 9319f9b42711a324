"""Keep tables' gradients unsummed until `step`, which sums and applies them in one pass.

Nothing is lost by that: whoever reads a table's `.grad` meanwhile gets it built. So clipping, a
`GradScaler` and `nw.accumulate` see an ordinary gradient, and no table changes before `step`.
Sharded tables always take this way, since their terms hold none of the caller's tensors.
"""

import functools
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node

from netwright._private.torch import (
    after_backward,
    current_backward,
    eager,
    has_gradient_hooks,
    times_written,
    will_run,
)
from netwright.embedding._bags import Terms
from netwright.embedding._gradient import gradients_of
from netwright.errors import ArgumentError

Offer = tuple[Terms, dict[int, Tensor]]  # and the tables that they are for, by place


class Deferred:
    """What backward passes have left for an optimizer."""

    def __init__(self) -> None:
        self.offers: list[tuple[Offer, int]] = []
        self.seen: set[int] = set()  # the ids of their tables, which outlast `drop`

    def keep(self, offer: Offer) -> None:
        self.offers.append((offer, _writes_to(offer[0])))
        self.seen.update(map(id, offer[1].values()))
        for table in offer[1].values():
            table.__class__ = watched(type(table))

    def drop(self) -> list[tuple[Offer, int]]:
        offers = self.offers
        self.offers = []
        for (_, tables), _ in offers:
            for table in tables.values():
                table.__class__ = table._netwright_saved_as  # type: ignore[attr-defined]
        return offers

    def take(self) -> list[Offer]:
        offers = self.drop()
        self.seen.clear()
        if any(_writes_to(terms) != writes for (terms, _), writes in offers):
            raise ArgumentError(
                "A table's ids, offsets or output gradient were changed in place after backward(), "
                "and in_backward=True reads them in step(). Change them after step()."
            )
        return [offer for offer, _ in offers]

    def build(self) -> None:
        """Give the tables ordinary gradients after all."""
        add_gradients(self.take())


owners: "weakref.WeakValueDictionary[int, Deferred]" = weakref.WeakValueDictionary()  # by table id
# Each lives in its backward pass's callback, so a pass that fails leaves nothing behind.
_passes: "weakref.WeakValueDictionary[int, _Pass]" = weakref.WeakValueDictionary()


def defer(node: Node, tables: Sequence[Tensor], terms: Terms, places: list[int]) -> list[int]:
    """Keep the terms of the places whose optimizer asked for them. Return the others."""
    if not (owners and terms.values.is_cpu):
        return places
    others = []
    accumulators = node.next_functions
    offers: dict[Deferred, dict[int, Tensor]] = defaultdict(dict)
    for place in places:
        table = tables[place]
        owner = owners.get(id(table))
        if owner is None or not terms.tables.each[place].sparse or has_gradient_hooks(table):
            others.append(place)
            continue
        try:
            # If not, the pass is for other inputs, and autograd would drop this gradient.
            if will_run(accumulators[place][0]):
                offers[owner][place] = table
        except RuntimeError:  # `torch.autograd.grad` wants the gradient, and no step
            others.append(place)
    for owner, offered in offers.items():
        if not owner.seen.isdisjoint(map(id, offered.values())):
            if terms.positions is None:
                raise ArgumentError(
                    "A table got a second backward() before step(), and its optimizer has "
                    "in_backward=True. Call step() after each backward(). To accumulate gradients "
                    "or to skip steps, make the optimizer with in_backward=False."
                )
            owner.build()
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
            add_gradients([(terms, tables) for _, terms, tables in self])
        else:
            for owner, terms, tables in self:
                owner.keep((terms, tables))


def add_gradients(offers: list[Offer]) -> None:
    sums: dict[Tensor, Tensor] = {}
    for terms, tables in offers:
        for table, gradient in zip(tables.values(), gradients_of(terms, tables), strict=True):
            sums[table] = sums[table] + gradient if table in sums else gradient
    for table, gradient in sums.items():
        table.grad = gradient if table.grad is None else table.grad + gradient


def _writes_to(terms: Terms) -> int:
    tensors = terms.values, *terms.ids, *terms.offsets, *terms.scales
    return sum([times_written(tensor) for tensor in tensors if tensor is not None])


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
