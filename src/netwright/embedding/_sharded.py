"""Calls of a sharded collection, and where their gradients go."""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import Node

from netwright._private.torch.autograd import after_backward, has_gradient_hooks, will_run
from netwright._private.torch.dtensors import forbid_norms, local_of, sharded_like
from netwright.embedding._bags import Bags, Terms, present
from netwright.embedding._cpu._routing import route
from netwright.embedding._exchange import Exchange, fail
from netwright.embedding._in_backward import Deferred, add_gradients, claims, owners
from netwright.embedding._lookup import apply_bag_lookup
from netwright.embedding._row_sums import RowSums
from netwright.errors import ArgumentError
from netwright.parallel._internal import Accumulation

# The calls that this rank has joined without a batch, by the id that they have on rank 0.
_joined: MutableMapping[Accumulation, dict[int, Exchange]] = weakref.WeakKeyDictionary()


def pool_sharded(module: nn.Module, prepare: Callable[[], Bags]) -> Tensor:
    """Return this rank's bags. `prepare` checks the arguments, and may raise on one rank only."""
    if accumulation := Accumulation.current():
        accumulation.announce(module, (id(prepare), None))
    exchange, fetched = _fetch(module, prepare)
    finish = functools.partial(_of_weights, module, prepare, exchange)
    return apply_bag_lookup(fetched, finish, *exchange.weights, *present(fetched.factors))


def join(
    module: nn.Module, prepare: Callable[[], Bags], key: int, places: list[int] | None
) -> None:
    """Serve a lookup or its backward pass, on a rank that has no micro-batch in this round."""
    accumulation = Accumulation.current()
    assert accumulation is not None
    exchanges = _joined.setdefault(accumulation, {})
    if places is None:
        exchanges[key], _ = _fetch(module, prepare)
    else:
        _hand_in(accumulation, exchanges[key], None, places)


def _fetch(module: Any, prepare: Callable[[], Bags]) -> tuple[Exchange, Bags]:
    try:
        bags = prepare()
        divisors = [module._divisors[name] for name in module]
        routes = route(bags, divisors, dist.get_rank(), dist.get_world_size())
    except Exception as error:
        fail(error, len(module), next(module.parameters()).device)
        raise
    exchange = Exchange(bags, routes)
    return exchange, exchange.fetch(bags, routes.slots)


def _of_weights(
    module: nn.Module,
    call: object,
    exchange: Exchange,
    node: Node,
    terms: Terms,
    places: list[int],
) -> dict[int, Tensor]:
    if not places:
        return {}
    if torch.is_grad_enabled():
        raise ArgumentError("Sharded tables have no second derivative. Drop create_graph=True.")
    weights = exchange.weights
    if accumulation := Accumulation.current():
        if any(map(has_gradient_hooks, weights)):
            raise ArgumentError(
                "nw.accumulate: a sharded table has a gradient hook, which would never see a "
                "batch's gradient. Remove it, and change the table's .grad after the loop."
            )
        accumulators = node.next_functions
        places = [place for place in places if will_run(accumulators[place][0])]
        accumulation.announce(module, (id(call), places))
        _hand_in(accumulation, exchange, terms, places)
        return {}
    gradients: dict[int, Tensor] = {}
    for untied, of_ranks in _sent_back(exchange, terms, places):
        means = _total(of_ranks)
        means.divide(len(of_ranks))
        offers, others = claims(node, weights, exchange.tables, untied)
        for owner, tables in offers.items():
            owner.add(RowSums({table: means[table] for table in tables.values()}))
        gradients |= {p: sharded_like(means[weights[p]].gradient(), weights[p]) for p in others}
    after_backward(functools.partial(_wrap_again, [weights[place] for place in gradients]))
    return gradients


def _sent_back(
    exchange: Exchange, terms: Terms | None, places: list[int]
) -> Iterator[tuple[list[int], list[RowSums]]]:
    """Yield places that share no weight, with what each rank has for them, in autograd's order."""
    of_ranks = exchange.send_back(terms, places)
    weights = exchange.weights
    if len(set(map(id, weights))) == len(weights):
        yield places, [RowSums({weights[p]: rows[p] for p in places}) for rows in of_ranks]
        return
    for place in reversed(places):
        yield [place], [RowSums({weights[place]: rows[place]}) for rows in of_ranks]


def _total(terms: list[RowSums]) -> RowSums:
    """Add in a tree, so that a row is copied only as often as that is deep."""
    if len(terms) == 1:
        return terms[0]
    total = _total(terms[: len(terms) // 2])
    total += _total(terms[len(terms) // 2 :])
    return total


def _hand_in(
    accumulation: Accumulation, exchange: Exchange, terms: Terms | None, places: list[int]
) -> None:
    """Keep each micro-batch's gradient apart, so that they are summed as unsharded ones are."""
    for _, of_ranks in _sent_back(exchange, terms, places):
        accumulation.add(of_ranks, _deliver)


def _deliver(sums: RowSums, size: int) -> None:
    """Leave the mean over a step with each table's optimizer, or else as its `.grad`."""
    sums.divide(size)
    offers: dict[Deferred | None, RowSums] = defaultdict(RowSums)
    for table, rows in sums.items():
        offers[owners.get(id(table)) if rows.table.sparse else None][table] = rows
    for owner, means in offers.items():
        if owner is None:
            add_gradients([], means)
            for table in means:
                forbid_norms(table.grad)
        else:
            owner.add(means)


def _wrap_again(weights: Sequence[Tensor]) -> None:
    """Autograd stores a plain DTensor, whose `to_local` and `full_tensor` fail if it is sparse."""
    for weight in weights:
        if weight.grad is not None:
            weight.grad = sharded_like(local_of(weight.grad), weight)
