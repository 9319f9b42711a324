"""Hand tables' unsummed gradients to their optimizer, which sums and applies them in one pass.

A table is updated only by a backward pass that would have filled its `.grad`, and that ends
without error. Where something is known to need the gradient, the table gets one after all. Where
that shows only after the update, the user is warned.
"""

import sys
import warnings
import weakref
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, Protocol, cast

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.nn.parallel import DistributedDataParallel

from netwright.embedding._bags import Terms
from netwright.embedding._eager import eager
from netwright.embedding._gradient import summed
from netwright.errors import ArgumentError


class Owner(Protocol):
    """An optimizer with `in_backward=True`."""

    param_groups: list[dict[str, Any]]

    def _take(self, terms: Terms, tables: dict[int, Tensor]) -> list[int]:
        """Update those of the tables, given by place, that it can. Return the others' places."""


_owners: dict[int, "weakref.ref[Owner]"] = {}  # by the table's id
# Each lives in its backward pass's callback, so a pass that fails leaves nothing behind.
_passes: "weakref.WeakValueDictionary[int, _Pass]" = weakref.WeakValueDictionary()


def register(table: Tensor, owner: Owner | None) -> None:
    """Let `owner` update the table for as long as it lives."""
    unwatch(table)
    key = id(table)
    if owner is None:
        _owners.pop(key, None)
    else:  # the callback dies with the reference, when another owner takes over
        _owners[key] = weakref.ref(owner, lambda _: _owners.pop(key, None))


def owner_of(table: Tensor) -> Owner | None:
    reference = _owners.get(id(table))
    return reference() if reference else None


def may_defer(is_training: bool) -> bool:
    """A pass in evaluation mode is seldom meant as a step, and DDP must average the gradient."""
    return is_training and bool(_owners) and DistributedDataParallel._active_ddp_module is None


def defer(node: Node, tables: Sequence[Tensor], terms: Terms, places: list[int]) -> list[int]:
    """Keep terms until this backward pass ends, where an optimizer asked. Return the others."""
    if not terms.values.is_cpu:
        return places
    others, accumulators, settings = [], node.next_functions, terms.tables.each
    offers: dict[Owner, dict[int, Tensor]] = defaultdict(dict)
    for place in places:
        table = tables[place]
        owner = owner_of(table) if settings[place].sparse else None
        if owner is None or table._backward_hooks or table._post_accumulate_grad_hooks:
            others.append(place)
            continue
        try:
            # If not, the pass is for other inputs, and autograd would drop this gradient.
            if torch._C._will_engine_execute_node(cast(Node, accumulators[place][0])):
                offers[owner][place] = table
        except RuntimeError:  # `torch.autograd.grad` wants the gradient, and no step
            others.append(place)
    if offers:
        key = torch._C._current_graph_task_id()
        if (current := _passes.get(key)) is None:
            current = _passes[key] = _Pass()
            torch.autograd.Variable._execution_engine.queue_callback(current.finish)
        current += [(owner, terms, offered) for owner, offered in offers.items()]
    return others


class _Pass(list[tuple[Owner, Terms, dict[int, Tensor]]]):
    """The terms of one backward pass, each with an optimizer and its tables by place."""

    @eager
    def finish(self) -> None:
        """A table with several uses gets a gradient after all, so that it takes a single step."""
        used = [id(table) for _, _, tables in self for table in tables.values()]
        shared = {key for key, uses in Counter(used).items() if uses > 1} if len(self) > 1 else ()
        gradients: dict[Tensor, Tensor] = {}
        for owner, terms, tables in self:
            alone = {p: t for p, t in tables.items() if t.grad is None and id(t) not in shared}
            if kept := [*tables.keys() - alone.keys(), *owner._take(terms, alone)]:
                for place, gradient in zip(kept, summed(terms, kept), strict=True):
                    table = tables[place]
                    gradients[table] = (
                        gradients[table] + gradient if table in gradients else gradient
                    )
        for table, gradient in gradients.items():
            table.grad = gradient if table.grad is None else table.grad + gradient


class UpdatedParameter(nn.Parameter):
    """The class of a table from its update until `step()`.

    PyTorch's clipping and GradScaler pass over a parameter whose `.grad` is None without a word.
    Their reading it is the only sign that the table needed them.
    """

    _netwright_saved_as = nn.Parameter

    @property
    def grad(self) -> Tensor | None:
        gradient = super().grad
        reader = sys._getframe(1).f_globals.get("__name__")
        if gradient is None and reader in _TOO_LATE and (owner := owner_of(self)):
            message = (
                f"A table was updated during backward(), because of in_backward=True, so "
                f"{_TOO_LATE[reader]}. Make its optimizer with in_backward=False."
            )
            parameters = (p for group in owner.param_groups for p in group["params"])
            if reader.endswith("grad_scaler") and all(p.grad is None for p in parameters):
                raise ArgumentError(message)  # the scaler is about to fail on its own
            warn_caller(message)
        return gradient

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        Tensor.grad.__set__(self, gradient)  # type: ignore[union-attr]


_TOO_LATE = {
    "torch.nn.utils.clip_grad": "its gradient was not clipped, nor counted in the norm",
    "torch.amp.grad_scaler": "the GradScaler neither unscaled its gradient nor checked it for infs",
}


def warn_caller(message: str) -> None:
    """Warn at the first caller outside PyTorch and netwright: the line in the user's loop."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("torch.", "netwright.")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def watch(table: Tensor) -> None:
    if type(table) is nn.Parameter:
        table.__class__ = UpdatedParameter


def unwatch(table: Tensor) -> None:
    if type(table) is UpdatedParameter:
        table.__class__ = nn.Parameter  # type: ignore[assignment]
