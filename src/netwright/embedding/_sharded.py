"""Calls of a sharded collection, and where their gradients go."""

import functools
import weakref
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import Node

from netwright._private.torch import after_backward, local_of, sharded_like, will_run
from netwright.embedding._bags import Bags, Terms, present
from netwright.embedding._cpu._routing import route
from netwright.embedding._exchange import Exchange, fail
from netwright.embedding._gradient import gradients_of, summed
from netwright.embedding._in_backward import defer
from netwright.embedding._lookup import apply_bag_lookup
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
        routes = route(bags, [module._divisors[name] for name in module], dist.get_world_size())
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
    if accumulation := Accumulation.current():
        places = [place for place in places if will_run(node.next_functions[place][0])]
        accumulation.announce(module, (id(call), places))
        _hand_in(accumulation, exchange, terms, places)
        return {}
    terms = exchange.terms(exchange.send_back(terms, places), None)
    places = defer(node, exchange.weights, terms, places)
    weights = {place: exchange.weights[place] for place in places}
    after_backward(functools.partial(_wrap_again, [*weights.values()]))
    return dict(zip(places, gradients_of(terms, weights), strict=True))


def _hand_in(
    accumulation: Accumulation, exchange: Exchange, terms: Terms | None, places: list[int]
) -> None:
    """Keep each micro-batch's gradient apart, so that they are summed as unsharded ones are."""
    received = exchange.send_back(terms, places)
    places = places[::-1]  # as autograd goes through tables that share a weight
    for rank, number in enumerate(accumulation.numbers):
        if number is not None:
            gradients = summed(exchange.terms(received, rank), places)
            for place, gradient in zip(places, gradients, strict=True):
                accumulation.add(exchange.weights[place], number, gradient)


def _wrap_again(weights: Sequence[Tensor]) -> None:
    """Autograd stores a plain DTensor, whose `to_local` and `full_tensor` fail if it is sparse."""
    for weight in weights:
        if weight.grad is not None:
            weight.grad = sharded_like(local_of(weight.grad), weight)
