"""Many tables in one call, with the bits of separate bags.

Where the tables cannot share a launch, as under export or with a hook on one of them, the
collection calls them one by one, and the results are the same.
"""

import functools
import operator
from collections.abc import Collection, Mapping
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from netwright.embedding._bags import MODES, BadLookupError, check_batches
from netwright.embedding._dispatch import (
    argument_error,
    is_plain,
    is_recorded,
    pool_alone,
    pool_together,
)
from netwright.embedding._layers import EmbeddingBag
from netwright.errors import ArgumentError

Inputs = Mapping[str, Tensor]


class EmbeddingBagCollection(nn.ModuleDict):
    """A `ModuleDict` of `EmbeddingBag`s that looks them all up in one call.

    Outputs, gradients and updates equal those of the separate bags, bit for bit.

    Args:
        tables: Each table's name, with its number of rows and their width.
        mode: How a bag's rows are combined: "sum", "mean" or "max".
        sparse: Whether gradients are sparse, for `SparseAdam` or `SparseAdagrad`.

    >>> tables = nw.EmbeddingBagCollection({"user": (1000, 16), "tags": (50, 4)}, sparse=True)
    >>> ids = {"user": torch.tensor([[3], [7]]), "tags": torch.tensor([1, 4, 9])}
    >>> tables(ids, offsets={"tags": torch.tensor([0, 2])}).shape
    torch.Size([2, 20])
    """

    def __init__(
        self, tables: Mapping[str, tuple[int, int]], *, mode: str = "mean", sparse: bool = False
    ) -> None:
        super().__init__()
        if mode not in MODES or (mode == "max" and sparse):
            raise ArgumentError(
                f"EmbeddingBagCollection got mode={mode!r} and sparse={sparse}. Choose 'sum' or "
                "'mean', or 'max' with sparse=False."
            )
        if not isinstance(tables, Mapping) or not tables:
            raise ArgumentError(
                f"EmbeddingBagCollection got {tables!r}. Give a dict such as "
                "{'user': (rows, width)}, with at least one table."
            )
        for name, shape in tables.items():
            if not isinstance(name, str) or not name or "." in name or hasattr(self, name):
                raise ArgumentError(
                    f"A table cannot be called {name!r}. As in any ModuleDict, choose a string "
                    "without a dot that is not one of its attributes, such as 'items' or 'type'."
                )
            self[name] = EmbeddingBag(*_checked(name, shape), mode=mode, sparse=sparse)

    def forward(
        self, ids: Inputs, offsets: Inputs | None = None, per_sample_weights: Inputs | None = None
    ) -> Tensor:
        """Return all tables' bags side by side, in the tables' order: [batch, sum of widths].

        Args:
            ids: For every table, ids of shape [batch, length], or flat ids if it has offsets.
            offsets: For each table with flat ids, where its bags start.
            per_sample_weights: For any of the tables, a factor for each id. Needs mode "sum".
        """
        tables = self._modules
        given = (
            _in_order(tables, "ids", ids),
            _in_order(tables, "offsets", offsets),
            _in_order(tables, "per_sample_weights", per_sample_weights),
        )
        if not torch.compiler.is_compiling():
            bags: list[Any] = [*tables.values()]
            if all(map(_is_ours, bags)):
                weights = [bag._parameters["weight"] for bag in bags]
                out = pool_together(_labels(*tables), bags, weights, *given)
                if out is not None:
                    return out
        elif torch.is_grad_enabled() and not is_recorded() and any(map(_is_sparse, self.values())):
            # One graph break for all tables: the compiler has no sparse tensors.
            joined: Tensor = torch.compiler.disable(self.forward)(ids, offsets, per_sample_weights)
            return joined
        labels = [f"Table {name!r}" for name in tables]  # the compiler cannot see through a cache
        outs = [_pooled(*args) for args in zip(labels, self.values(), *given, strict=True)]
        if not is_recorded():
            check_batches(labels, [out.shape[0] for out in outs])
        return torch.cat(outs, 1)


@functools.lru_cache(256)
def _labels(*names: str) -> tuple[str, ...]:
    return tuple(f"Table {name!r}" for name in names)


def _in_order(tables: Collection[str], argument: str, given: Inputs | None) -> list[Any]:
    """Return each table's tensor from a dict, or None. Only the ids must be there for all."""
    is_needed = argument == "ids"
    if given is None and not is_needed:
        return [None] * len(tables)
    if not isinstance(given, Mapping):
        raise ArgumentError(
            f"{argument} is a {type(given).__name__}. Give a dict of tensors by table: {[*tables]}."
        )
    for name in given:
        if name not in tables:
            raise ArgumentError(
                f"{argument} has {name!r}, which is no table. Give only {[*tables]}."
            )
    tensors = [given.get(name) for name in tables]
    for name, tensor in zip(tables, tensors, strict=True):
        if not isinstance(tensor, Tensor) and (is_needed or tensor is not None):
            found = "nothing" if tensor is None else f"a {type(tensor).__name__}"
            raise ArgumentError(f"{argument} has {found} for table {name!r}. Give a tensor.")
    return tensors


def _checked(name: str, shape: tuple[int, int]) -> tuple[int, int]:
    try:
        rows, width = map(operator.index, shape)
    except (TypeError, ValueError):
        rows = width = 0
    if rows < 1 or width < 1:
        raise ArgumentError(
            f"Table {name!r} has shape {shape!r}. Give (rows, width), both positive integers."
        )
    return rows, width


def _is_sparse(bag: nn.Module) -> bool:
    return isinstance(bag, EmbeddingBag) and bag.sparse


def _is_ours(bag: nn.Module | None) -> TypeGuard[EmbeddingBag]:
    """Say whether calling this table would run `EmbeddingBag.forward` and nothing else."""
    if type(bag) is not EmbeddingBag or "weight" not in bag._parameters:
        return False
    forward = bag._forward_hooks or bag._forward_pre_hooks or "forward" in bag.__dict__
    return not (forward or bag._backward_hooks or bag._backward_pre_hooks)


def _pooled(
    label: str, bag: nn.Module, ids: Tensor, offsets: Tensor | None, factors: Tensor | None
) -> Tensor:
    """Look up one table by itself, and name it in any error."""
    if _is_ours(bag) and is_plain(bag.weight, ids):
        if problem := argument_error(bag, bag.weight, ids, offsets, factors):
            raise BadLookupError(f"{label} {problem}")
        return pool_alone(label, bag, bag.weight, ids, offsets, factors)
    try:
        out: Tensor = bag(ids, offsets, factors)
    except BadLookupError as error:
        raise BadLookupError(f"{label}: {error}") from None
    return out
