"""Decide which net each node and weight goes to, and in what order."""

import math
from collections import deque

import onnx_ir as ir

from netwright._onnx.walk import reads
from netwright.caffe2._origins import header_of, is_state, step_of

Item = ir.Node | ir.Value  # a value is a weight, or an input that has a placeholder


def schedule(
    model: ir.Model, movable: frozenset[str] | None = None
) -> tuple[list[Item], list[Item]]:
    """Return the items of the init net and of the predict net.

    With `movable`, weights and those operators go to the init net where they can.
    """
    graph = model.graph
    header = header_of(model)
    weights = list(graph.initializers.values())
    early: set[Item] = set()
    if header.predict is None:
        early = {*weights, *graph}
    elif header.init is not None or movable is not None:
        early = _early(graph, movable)
    first, second = (
        _interleave(
            [node for node in graph if (node in early) == is_init],
            [value for value in weights if (value in early) == is_init],
        )
        for is_init in (True, False)
    )
    return first, second


def _early(graph: ir.Graph, movable: frozenset[str] | None) -> set[Item]:
    early: set[Item] = {
        value
        for value in graph.initializers.values()
        if (step := step_of(value)) is None
        or step.is_init
        or not (movable is None or is_state(value))
    }
    known = set(early)
    new = []
    for node in graph:
        if not known.issuperset(sources := reads(node)):
            continue
        step = step_of(node)
        moves = node.op_type in (movable or ()) and not any(
            map(is_state, (*sources, *node.outputs))
        )
        if moves or (step is not None and step.is_init):
            early.add(node)
        elif step is None:
            new.append(node)
        else:
            continue
        known.update(node.outputs)
    for node in reversed(new):  # a new node runs in the init net only if that reads it
        if any(reader in early for value in node.outputs for reader in value.consumers()):
            early.add(node)
    return early


def place_of(item: Item) -> float:
    return step.place if (step := step_of(item)) is not None else math.inf


def _interleave(nodes: list[ir.Node], weights: list[ir.Value]) -> list[Item]:
    """Put weights where they were loaded from, or else just before their first reader."""
    waiting = deque(sorted(weights, key=place_of))
    own = set(weights)
    order: dict[Item, None] = {}
    for node in nodes:
        while waiting and place_of(waiting[0]) < place_of(node) < math.inf:
            order[waiting.popleft()] = None
        order.update((value, None) for value in reads(node) if value in own)
        order[node] = None
    return list(order | dict.fromkeys(waiting))
