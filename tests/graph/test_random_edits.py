"""Random edits on random nested graphs, against a NumPy evaluation of what each edit means."""

import itertools
from dataclasses import dataclass, field

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper

import netwright as nw
from netwright.errors import GraphError
from tests.graph.models import outputs

# Exact in integers, where even overflow agrees.
FUNCTIONS = {
    "Neg": np.negative,
    "Abs": np.abs,
    "Add": np.add,
    "Sub": np.subtract,
    "Max": np.maximum,
}
ARITY = {"Neg": 1, "Abs": 1, "Add": 2, "Sub": 2, "Max": 2, "If": 0, "Loop": 1}
WEIGHT = np.int32([[3, -5]])


@dataclass(eq=False)
class Tensor:
    """An expression. A body is (carried value or None, nodes, [result])."""

    name: str | None
    op: str = "source"
    inputs: list = field(default_factory=list)
    bodies: list = field(default_factory=list)


def evaluate(tensor, known):
    if tensor not in known:
        operands = [evaluate(operand, known) for operand in tensor.inputs]
        if tensor.op == "If":
            value = evaluate(tensor.bodies[0 if known["flag"] else 1][2][0], dict(known))
        elif tensor.op == "Loop":
            (value,), (carried, _, (result,)) = operands, tensor.bodies[0]
            for _ in range(2):
                value = evaluate(result, known | {carried: value})
        else:
            value = FUNCTIONS[tensor.op](*operands)
        known[tensor] = value
    return known[tensor]


def depends_on(tensor, other):
    sources = [*tensor.inputs, *(node for body in tensor.bodies for node in (*body[1], *body[2]))]
    return tensor is other or any(depends_on(source, other) for source in sources)


def draw_nodes(draw, visible, names, depth):
    nodes = []
    for _ in range(draw(st.integers(1, 5 - depth))):
        scope = visible + nodes
        op = draw(st.sampled_from(list(FUNCTIONS if depth == 2 else ARITY)))
        node = Tensor(next(names), op, [draw(st.sampled_from(scope)) for _ in range(ARITY[op])])
        for _ in range({"If": 2, "Loop": 1}.get(op, 0)):
            carried = [Tensor(next(names))] if op == "Loop" else []
            inner = draw_nodes(draw, scope + carried, names, depth + 1)
            node.bodies.append((carried[0] if carried else None, inner, [inner[-1]]))
        nodes.append(node)
    return nodes


def info(name, dtype=onnx.TensorProto.INT32, shape=(1, 2)):
    return helper.make_tensor_value_info(name, dtype, shape)


def to_onnx(node):
    inputs, graphs = [operand.name for operand in node.inputs], []
    for carried, inner, (result,) in node.bodies:
        nodes, ins, outs = list(map(to_onnx, inner)), [], [info(result.name)]
        if carried:
            step, go, again = (f"{node.name}.{part}" for part in ("step", "go", "again"))
            ins = [info(step, 7, []), info(go, 9, []), info(carried.name)]
            nodes.append(helper.make_node("Identity", [go], [again]))
            outs.insert(0, info(again, 9, []))
        graphs.append(helper.make_graph(nodes, result.name, ins, outs))
    inputs = {"If": ["flag"], "Loop": ["trips", "", *inputs]}.get(node.op, inputs)
    keys = ["body"] if node.op == "Loop" else ["then_branch", "else_branch"]
    bodies = dict(zip(keys, graphs, strict=False))
    return helper.make_node(node.op, inputs, [node.name], f"node {node.name}", **bodies)


def flatten(nodes):
    for node in nodes:
        yield node
        for body in node.bodies:
            yield from flatten(body[1])


@given(st.data())
@settings(max_examples=60)
def test_random_edits_mean_what_they_say(data):
    draw, names = data.draw, (f"t{number}" for number in itertools.count())
    x, w = Tensor("x"), Tensor("w")
    top = draw_nodes(draw, [x, w], names, 0)
    ends, nodes = [top[-1]], list(flatten(top))
    node_names = {node: f"node {node.name}" for node in nodes}
    weights = [
        onnx.numpy_helper.from_array(*item) for item in ((WEIGHT, "w"), (np.int64(2), "trips"))
    ]
    graph = helper.make_graph(
        list(map(to_onnx, top)),
        "g",
        [info("x"), info("flag", 9, [])],
        [info(top[-1].name)],
        weights,
    )
    net = nw.Net(
        helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 18)])
    )
    added = []

    def reroute(tensor):
        other = draw(st.sampled_from([x, w, *top]))
        readers = [node for node in (*nodes, *added) if tensor in node.inputs]
        plain = [node for node in readers if node in node_names and not node.bodies]
        chosen = draw(st.none() | st.lists(st.sampled_from(plain), min_size=1)) if plain else None
        bodies = [(node, body[2]) for node in nodes for body in node.bodies if tensor in body[2]]
        results = [] if chosen else [r for r in (ends, *(r for _, r in bodies)) if tensor in r]
        if (tensor in ends and tensor is x and not chosen) or not (readers or results):
            return
        targets = {*(chosen or readers)}
        owners = [
            n
            for n in top
            if any(tensor is t or tensor is b[0] for b in n.bodies for t in flatten(b[1]))
        ]

        def edit():
            consumers = chosen and [node_names[node] for node in chosen]
            return net.reroute(tensor.name, lambda op, t: op.Sub(t, other.name), consumers)

        if any(depends_on(other, node) for node in (*targets, *owners)):
            before = net.to_proto()
            with pytest.raises(GraphError, match="cycle"):
                edit()
            assert net.to_proto() == before
            return
        assert edit() == len(targets) + len(results)
        new = Tensor(None, "Sub", [tensor, other])
        for operands in (*(node.inputs for node in targets), *results):
            operands[:] = [new if operand is tensor else operand for operand in operands]
        for node in nodes:  # a node of a body counts towards what its owner depends on
            for body in node.bodies:
                if tensor in body[1]:
                    body[1].append(new)
        added.append(new)
        if results:
            new.name, tensor.name = tensor.name, net.producer(tensor.name).inputs[0].name

    for _ in range(draw(st.integers(1, 6))):
        action = draw(st.sampled_from(["reroute"] * 3 + ["rename", "expose", "halves"]))
        tensor = draw(st.sampled_from([x, w, *nodes]))
        if action == "reroute":
            reroute(tensor)
        elif action == "rename" and tensor is not x:
            net.rename(tensor.name, new_name := next(names))
            tensor.name = new_name
        elif action == "expose" and tensor in top and tensor not in ends:
            net.expose(tensor.name)
            ends.append(tensor)
        elif action == "halves":
            net = nw.Net.complete(*net.split_init()) if net.consumers(w.name) else net

    feed = np.int32([[7, -2]])
    for result, flag in itertools.product((net, net.cut()), (True, False)):
        actual = outputs(result, x=feed, flag=flag)
        assert list(actual) == [end.name for end in ends]
        for end in ends:
            expected = evaluate(end, {x: feed, w: WEIGHT, "flag": flag})
            np.testing.assert_array_equal(actual[end.name], expected)
