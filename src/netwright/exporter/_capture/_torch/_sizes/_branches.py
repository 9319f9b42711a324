"""Join the traces of a module's paths into one graph, which tests their guards as it runs."""

import functools
import textwrap
from collections.abc import Collection, Iterable, Sequence

import numpy as np
import onnx_ir as ir
import sympy
from onnx_ir.passes import common as passes
from onnx_ir.tape import Tape
from sympy.logic.boolalg import Boolean

from netwright._onnx.passes import prune
from netwright._onnx.walk import ancestors, bodies, is_random, name_of
from netwright.errors import ExportError
from netwright.exporter._capture._torch._sizes._axes import Axis, declared_size

# ONNX's operator for each function in a guard. Several are applied in turn.
_OPERATORS = {
    **{name: [name] for name in ("Add", "Mul", "Max", "Min", "Abs", "And", "Or", "Not")},
    **{name: ["Pow"] for name in ("Pow", "PowByNatural", "FloatPow")},
    **{name: ["Div"] for name in ("IntTrueDiv", "FloatTrueDiv", "CleanDiv")},
    **{name: ["Mod"] for name in ("Mod", "PythonMod")},
    **{name: ["Floor"] for name in ("floor", "FloorToInt")},
    **{name: ["Ceil"] for name in ("ceiling", "CeilToInt")},
    **{name: ["Identity"] for name in ("ToFloat", "TruncToInt", "Identity")},
    "FloorDiv": ["Div", "Floor"],
    "RoundToInt": ["Round"],
    "OpaqueUnaryFn_sqrt": ["Sqrt"],
    "Equality": ["Equal"],
    "Unequality": ["Equal", "Not"],
    "StrictLessThan": ["Less"],
    "LessThan": ["LessOrEqual"],
    "StrictGreaterThan": ["Greater"],
    "GreaterThan": ["GreaterOrEqual"],
}


def joined(
    paths: Sequence[tuple[ir.Model, Boolean]], axes: Sequence[Axis], guarded: Collection[str]
) -> ir.Model:
    """Return a model that takes a path whose condition holds. If none does, `guarded` fail.

    Needs: models with the same inputs and outputs. Changes: all of them. What the paths have in
    common is computed once, outside the branches.
    """
    model = paths[0][0]
    graph = model.graph
    names = [name_of(value) for value in graph.outputs]
    for other, condition in paths[1:]:
        _add_branch(model, other, condition, axes)
    covered = sympy.Or(*(condition for _, condition in paths))
    if covered != sympy.true and not _is_exhaustive(covered):
        _bound(graph, covered, axes, [n for n, name in enumerate(names) if name in guarded])
    elif len(paths) == 1:
        return model
    for node in graph.all_nodes():
        for value in node.outputs:
            value.name = f"{value.name}.path" if value.name in names else value.name
    for value, name in zip(graph.outputs, names, strict=True):
        value.name = name
    prune(model)
    passes.NameFixPass()(model)
    return model


def _is_exhaustive(condition: Boolean) -> bool:
    """Say whether a condition is true whichever way each of its comparisons comes out."""
    atoms: dict[Boolean, Boolean] = {}
    for comparison in sorted(condition.atoms(sympy.Rel), key=str):
        if comparison not in atoms:
            atoms[comparison] = flag = sympy.Dummy()
            atoms[~comparison] = ~flag
    return not sympy.satisfiable(~condition.xreplace(atoms))


def require_same_types(first: ir.Model, other: ir.Model) -> None:
    for old, new in zip(first.graph.outputs, other.graph.outputs, strict=True):
        if old.dtype != new.dtype:
            raise ExportError(
                f"the module returns {old.name!r} as {old.dtype} at some sizes and as {new.dtype} "
                "at others. Give it one dtype."
            )


def _add_branch(model: ir.Model, other: ir.Model, condition: Boolean, axes: Sequence[Axis]) -> None:
    graph = model.graph
    count = len(graph.outputs)
    _absorb(model, other, axes)
    pairs = list(zip(graph.outputs[count:], graph.outputs[:count], strict=True))
    results = [old for _, old in pairs]
    graph.outputs.clear()
    if differing := [n for n, (new, old) in enumerate(pairs) if new is not old]:
        sides = [[pairs[number][side] for number in differing] for side in (0, 1)]
        then, otherwise = map(_producers, sides)
        shared = (then & otherwise) | _producers(old for new, old in pairs if new is old)
        branches = {
            "then_branch": _body(graph, sides[0], then - shared),
            "else_branch": _body(graph, sides[1], otherwise - shared),
        }
        tape = Tape(graph)
        test = _value(condition, tape, graph, axes)
        chosen = tape.op_multi_out("If", [test], branches, num_outputs=len(differing))
        for number, value in zip(differing, chosen, strict=True):
            new, old = pairs[number]
            value.type = old.type
            value.shape = _common(old.shape, new.shape) or old.shape
            results[number] = value
    graph.outputs.extend(results)


def _absorb(model: ir.Model, other: ir.Model, axes: Sequence[Axis]) -> None:
    """Move the other graph's nodes and outputs in, but for what the model computes already."""
    graph = model.graph
    source = other.graph
    for old, new in zip(graph.inputs, source.inputs, strict=True):
        new.replace_all_uses_with(old, replace_graph_outputs=False)
    for axis in axes:  # the model may tie two axes that the other path does not
        is_free = not isinstance(declared_size(model, axis), int)
        if is_free and str(declared_size(other, axis)) == axis.label:
            shape = graph.inputs[axis.input].shape = ir.Shape(graph.inputs[axis.input].shape or ())
            shape[axis.number] = axis.label
    outputs = list(source.outputs)
    weights = list(source.initializers.values())
    nodes = list(source)
    source.outputs.clear()
    source.initializers.clear()
    source.remove(nodes)
    for weight in weights:
        while weight.name in graph.initializers:
            weight.name = f"{weight.name}_"
        graph.register_initializer(weight)
    own = list(graph)
    graph.extend(nodes)
    graph.outputs.extend(outputs)
    graph.opset_imports.update(source.opset_imports)
    passes.DeduplicateHashedInitializersPass()(model)
    known = {_signature(n): n for n in own if not bodies(n) and not is_random(model, n)}
    for node in nodes:
        if (twin := known.get(_signature(node))) is not None:
            for new, old in zip(node.outputs, twin.outputs, strict=True):
                old.shape = _common(old.shape, new.shape) or (
                    old.shape if old.is_graph_output() else None
                )
                new.replace_all_uses_with(old, replace_graph_outputs=True)
            graph.remove(node, safe=True)


def _signature(node: ir.Node) -> tuple[object, ...]:
    attributes = (
        ir.serde.serialize_attribute(a).SerializeToString() for a in node.attributes.values()
    )
    return node.op_identifier(), len(node.outputs), *node.inputs, *attributes


def _common(first: ir.Shape | None, second: ir.Shape | None) -> ir.Shape | None:
    if first is None or second is None or len(first) != len(second):
        return None
    return ir.Shape([a if a == b else None for a, b in zip(first, second, strict=True)])


def _producers(values: Iterable[ir.Value]) -> set[ir.Node | None]:
    return {value.producer() for value in ancestors(values)}


def _body(graph: ir.Graph, results: list[ir.Value], own: set[ir.Node | None]) -> ir.Graph:
    """Take these nodes out of the graph, as a branch."""
    nodes = [node for node in graph if node in own]
    graph.remove(nodes)
    ends = [ir.node("Identity", [value]) for value in results]
    for end, value in zip(ends, results, strict=True):
        end.outputs[0].type = value.type
    return ir.Graph([], [end.outputs[0] for end in ends], nodes=[*nodes, *ends], name="path")


def _bound(graph: ir.Graph, condition: Boolean, axes: Sequence[Axis], outputs: list[int]) -> None:
    """Make outputs depend on a Reshape that is invalid unless the condition holds.

    Every runtime refuses that, and ONNX Runtime's error has the name of the node.
    """
    tape = Tape(graph)
    zero, one, two = (tape.op("Constant", [], {"value_ints": [n]}) for n in range(3))
    size = tape.op("Where", [_value(condition, tape, graph, axes), one, two])
    name = textwrap.shorten(f"Unsupported input sizes. The file needs {condition}", 400)
    checked = tape.op("Reshape", [zero, size], name=name)
    for number in outputs:
        old = graph.outputs[number]
        shape = tape.op("Add", [tape.op("Shape", [old]), checked])
        new = graph.outputs[number] = tape.op("Reshape", [old, shape], {"allowzero": 1})
        new.type = old.type
        new.shape = old.shape


def _value(formula: sympy.Basic, tape: Tape, graph: ir.Graph, axes: Sequence[Axis]) -> ir.Value:
    """Add nodes that compute a guard, or a number in it: int64 if it is whole, or else double."""
    if formula.is_Symbol:
        axis = next(axis for axis in axes if axis.symbol == formula)
        return tape.op(
            "Shape", [graph.inputs[axis.input]], {"start": axis.number, "end": axis.number + 1}
        )
    if formula.is_Atom:
        kind = int if formula.is_Integer else float if formula.is_Number else bool
        return tape.op("Constant", [], {"value": ir.tensor(np.array([kind(formula)]))})
    if (operators := _OPERATORS.get(type(formula).__name__)) is None:
        raise ExportError(
            f"the module branches on {formula}, which a graph cannot test. Compare sizes with "
            "whole-number arithmetic, or give samples of one shape and pass dynamic_shapes={}."
        )
    operands = [_value(argument, tape, graph, axes) for argument in formula.args]
    numbers = [part for part in (formula, *formula.args) if isinstance(part, sympy.Expr)]
    is_real = "Div" in operators or not all(number.is_integer for number in numbers)
    if is_real:
        operands = [tape.op("Cast", [value], {"to": ir.DataType.DOUBLE}) for value in operands]
    if len(operands) > 1:
        first, *operators = operators
        operands = [functools.reduce(lambda a, b: tape.op(first, [a, b]), operands)]
    result = functools.reduce(lambda value, name: tape.op(name, [value]), operators, operands[0])
    if is_real and formula.is_integer:
        return tape.op("Cast", [result], {"to": ir.DataType.INT64})
    return result
