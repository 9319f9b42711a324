"""Many tables in one call, with the bits of separate bags.

Where the tables cannot share a launch, as under export or with a hook on one of them, the
collection calls them one by one, and the results are the same.
"""

import functools
import operator
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from netwright._private.torch.compiler import is_recorded
from netwright._private.torch.modules import bare_weights
from netwright.embedding._bags import FLOATS, MODES, BadLookupError, Bags, bags_for, check_batches
from netwright.embedding._dispatch import (
    Arguments,
    argument_error,
    check_together,
    is_plain,
    pool_alone,
    pool_together,
)
from netwright.embedding._hashing import hashed_rows
from netwright.embedding._layers import EmbeddingBag
from netwright.embedding._sharded import join, pool_sharded
from netwright.errors import ArgumentError

Inputs = Mapping[str, Tensor]
_IS_HASHED = operator.attrgetter("hashed")


class EmbeddingBagCollection(nn.ModuleDict):
    """A `ModuleDict` of `EmbeddingBag`s that looks them all up in one call.

    Outputs, gradients and updates equal those of the separate bags, bit for bit.

    Args:
        tables: Each table's name, with its number of rows and their width.
        mode: How a bag's rows are combined: "sum", "mean" or "max".
        sparse: Whether gradients are sparse, for `SparseAdam` or `SparseAdagrad`.
        hashed: The tables that take raw ids: any int64, which a fixed hash turns into a row.

    >>> tables = nw.EmbeddingBagCollection({"user": (1000, 16), "tags": (50, 4)}, sparse=True)
    >>> ids = {"user": torch.tensor([[3], [7]]), "tags": torch.tensor([1, 4, 9])}
    >>> tables(ids, offsets={"tags": torch.tensor([0, 2])}).shape
    torch.Size([2, 20])
    """

    _divisors: dict[str, int] | None = None  # once sharded, each table's for `route`

    def __init__(
        self,
        tables: Mapping[str, tuple[int, int]],
        *,
        mode: str = "mean",
        sparse: bool = False,
        hashed: Collection[str] = (),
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
        for name in [hashed] if isinstance(hashed, str) else hashed:
            if name not in tables:
                raise ArgumentError(
                    f"hashed has {name!r}, which is no table. Give only {[*tables]}."
                )
            self[name].hashed = True  # type: ignore[assignment]

    def forward(
        self, ids: Inputs, offsets: Inputs | None = None, per_sample_weights: Inputs | None = None
    ) -> Tensor:
        """Return all tables' bags side by side, in the tables' order: [batch, sum of widths].

        Args:
            ids: For every table, ids of shape [batch, length], or flat ids if it has offsets.
            offsets: For each table with flat ids, where its bags start.
            per_sample_weights: For any of the tables, a factor for each id. Needs mode "sum".
        """
        is_compiling = torch.compiler.is_compiling()
        if is_recorded():
            if self._divisors:
                raise ArgumentError(
                    "Sharded tables cannot be exported or traced. Build the model without shard, "
                    "in one process, and load its checkpoint: nw.load(run, key=..., mmap=True)."
                )
            return torch.cat(self._one_by_one(ids, offsets, per_sample_weights), 1)
        if is_compiling and (self._divisors or (torch.is_grad_enabled() and self._is_sparse())):
            # One graph break for all tables: the compiler has no sparse tensors.
            joined: Tensor = torch.compiler.disable(self.forward)(ids, offsets, per_sample_weights)
            return joined
        if self._divisors:
            return pool_sharded(self, lambda: self._sharded_bags(ids, offsets, per_sample_weights))
        arguments = None if is_compiling else self._arguments(ids, offsets, per_sample_weights)
        if arguments and (out := pool_together(arguments)) is not None:
            return out
        outs = self._one_by_one(ids, offsets, per_sample_weights)
        check_batches([f"Table {name!r}" for name in self], [out.shape[0] for out in outs])
        return torch.cat(outs, 1)

    def _is_sparse(self) -> bool:
        return any(isinstance(bag, EmbeddingBag) and bag.sparse for bag in self.values())

    def _one_by_one(self, *given: Inputs | None) -> list[Tensor]:
        columns = _in_order(self.keys(), given)
        return [_pooled(*args) for args in zip(self.keys(), self.values(), *columns, strict=True)]

    def _arguments(self, *given: Inputs | None) -> Arguments | None:
        """Return None if calling some table would do more than `EmbeddingBag.forward`."""
        bags: list[Any] = [*self.values()]
        if (weights := bare_weights(bags, EmbeddingBag)) is None:
            return None
        ids, offsets, factors = _in_order(self.keys(), given)
        if any(map(_IS_HASHED, bags)):
            ids = [*map(_rows, bags, weights, ids)]
        return Arguments(_labels(*self), bags, weights, ids, offsets, factors)

    def _sharded_bags(self, *given: Inputs | None) -> Bags:
        arguments = self._arguments(*given)
        checked = arguments and check_together(arguments)
        if arguments and checked and checked.sharded == len(self):
            return bags_for(checked.tables, *arguments[2:])
        self._check_shardable()
        for label, *args in zip(*arguments or (), strict=True):
            _check_arguments(label, *args)
        raise ArgumentError(
            "Sharded tables need plain tensors as inputs, and the weights that shard gave them. "
            "Load values into those weights in place, and add no table after shard."
        )

    def _check_shardable(self) -> None:
        bags: list[Any] = [*self.values()]
        for name, bag in zip(self, bags, strict=True):
            if bare_weights([bag], EmbeddingBag) is None or bag.max_norm is not None:
                raise ArgumentError(
                    f"Table {name!r} cannot be sharded, as its rows are looked up on other ranks. "
                    "Use an nw.EmbeddingBag without max_norm, module hooks or parametrizations."
                )
            if bag.weight.dtype != bags[0].weight.dtype or bag.weight.dtype not in FLOATS:
                raise ArgumentError(
                    f"Table {name!r} is {bag.weight.dtype}. Give the tables of a sharded "
                    "collection one floating-point dtype, or make a collection for each."
                )

    def _join(self, message: tuple[int, list[int] | None]) -> None:
        """`nw.accumulate` calls this on a rank that has no micro-batch."""
        nothing = torch.empty(0, 1, dtype=torch.int64, device=next(self.parameters()).device)
        join(self, lambda: self._sharded_bags(dict.fromkeys(self, nothing), None, None), *message)


@functools.lru_cache(256)
def _labels(*names: str) -> tuple[str, ...]:
    return tuple(f"Table {name!r}" for name in names)


def _in_order(tables: Collection[str], given: tuple[Inputs | None, ...]) -> list[list[Any]]:
    names = "ids", "offsets", "per_sample_weights"
    return [_column(tables, *argument) for argument in zip(names, given, strict=True)]


def _column(tables: Collection[str], argument: str, given: Inputs | None) -> list[Any]:
    """Return each table's tensor from a dict, or None. Only the ids must be there for all."""
    is_needed = argument == "ids"
    if given is None and not is_needed:
        return [None] * len(tables)
    if not isinstance(given, Mapping):
        raise ArgumentError(
            f"{argument} is a {type(given).__name__}. Give a dict of tensors by table: {[*tables]}."
        )
    for name in given.keys() - tables:
        raise ArgumentError(f"{argument} has {name!r}, which is no table. Give only {[*tables]}.")
    tensors = [*map(given.get, tables)]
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


def _rows(bag: Any, weight: Tensor, ids: Tensor) -> Tensor:
    return hashed_rows(ids, weight.shape[0], bag.padding_idx) if bag.hashed else ids


def _check_arguments(label: str, *args: Any) -> None:
    if problem := argument_error(*args):
        raise BadLookupError(f"{label} {problem}")


def _pooled(
    name: str, bag: Any, ids: Tensor, offsets: Tensor | None, factors: Tensor | None
) -> Tensor:
    """Look up one table by itself, and name it in any error."""
    label = f"Table {name!r}"
    if bare_weights([bag], EmbeddingBag) is not None and is_plain(bag.weight, ids):
        args = label, bag, bag.weight, _rows(bag, bag.weight, ids), offsets, factors
        _check_arguments(*args)
        return pool_alone(*args)
    try:
        out: Tensor = bag(ids, offsets, factors)
    except BadLookupError as error:
        raise BadLookupError(f"{label}: {error}") from None
    return out
