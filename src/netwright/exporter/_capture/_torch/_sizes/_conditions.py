"""Nodes that test a condition on input sizes as the graph runs."""

import functools
import textwrap
from collections.abc import Collection, Sequence

import numpy as np
import onnx_ir as ir
import sympy
from onnx_ir.tape import Tape
from sympy.logic.boolalg import Boolean

from netwright.errors import ExportError
from netwright.exporter._capture._torch._sizes._axes import Axis

# The functions in a guard, by the operators of ONNX that compute each in turn.
_FUNCTIONS = {
    "Pow": "Pow PowByNatural FloatPow",
    "Div": "IntTrueDiv FloatTrueDiv CleanDiv",
    "Div Floor": "FloorDiv",
    "Mod": "Mod PythonMod",
    "Floor": "floor FloorToInt",
    "Ceil": "ceiling CeilToInt",
    "Round": "RoundToInt",
    "Identity": "ToFloat TruncToInt Identity",
    "Sqrt": "OpaqueUnaryFn_sqrt",
    "Equal": "Equality",
    "Equal Not": "Unequality",
    "Less": "StrictLessThan",
    "LessOrEqual": "LessThan",
    "Greater": "StrictGreaterThan",
    "GreaterOrEqual": "GreaterThan",
} | {name: name for name in ("Add", "Mul", "Max", "Min", "Abs", "And", "Or", "Not")}
_OPERATORS = {name: how.split() for how, names in _FUNCTIONS.items() for name in names.split()}


def is_exhaustive(condition: Boolean) -> bool:
    """Say whether a condition is true whichever way each of its comparisons comes out."""
    atoms: dict[Boolean, Boolean] = {}
    for comparison in sorted(condition.atoms(sympy.Rel), key=str):
        if comparison not in atoms:
            atoms[comparison] = flag = sympy.Dummy()
            atoms[~comparison] = ~flag
    return not sympy.satisfiable(~condition.xreplace(atoms))


def bound(
    graph: ir.Graph, condition: Boolean, axes: Sequence[Axis], outputs: Collection[str]
) -> None:
    """Make outputs depend on a Reshape that is invalid unless the condition holds.

    Every runtime refuses that, and ONNX Runtime's error has the name of the node.
    """
    tape = Tape(graph)
    zero, one, two = (tape.op("Constant", [], {"value_ints": [n]}) for n in range(3))
    size = tape.op("Where", [computed(condition, graph, axes, tape), one, two])
    name = textwrap.shorten(f"Unsupported input sizes. The file needs {condition}", 400)
    checked = tape.op("Reshape", [zero, size], name=name)
    for number, old in enumerate(graph.outputs):
        if old.name in outputs:
            shape = tape.op("Add", [tape.op("Shape", [old]), checked])
            new = ir.Value(name=old.name, type=old.type, shape=old.shape)
            graph.outputs[number] = tape.op("Reshape", [old, shape], {"allowzero": 1}, output=new)


def computed(formula: sympy.Basic, graph: ir.Graph, axes: Sequence[Axis], tape: Tape) -> ir.Value:
    """Add nodes that compute a guard, or a number in it: int64 if it is whole, or else double."""
    if formula.is_Symbol:
        axis = next(axis for axis in axes if axis.symbol == formula)
        span = {"start": axis.number, "end": axis.number + 1}
        return tape.op("Shape", [graph.inputs[axis.input]], span)
    if formula.is_Atom:
        kind = int if formula.is_Integer else float if formula.is_Number else bool
        return tape.op("Constant", [], {"value": ir.tensor(np.array([kind(formula)]))})
    if (operators := _OPERATORS.get(type(formula).__name__)) is None:
        raise ExportError(
            f"the module branches on {formula}, which a graph cannot test. Compare sizes with "
            "whole-number arithmetic, or give samples of one shape and pass dynamic_shapes={}."
        )
    operands = [computed(argument, graph, axes, tape) for argument in formula.args]
    numbers = [part for part in (formula, *formula.args) if isinstance(part, sympy.Expr)]
    is_real = "Div" in operators or not all(number.is_integer for number in numbers)
    if is_real:
        operands = [tape.op("Cast", [value], {"to": ir.DataType.DOUBLE}) for value in operands]
    result, *others = operands
    if others:
        first, *operators = operators
        result = functools.reduce(lambda a, b: tape.op(first, [a, b]), operands)
    for name in operators:
        result = tape.op(name, [result])
    if is_real and formula.is_integer:
        return tape.op("Cast", [result], {"to": ir.DataType.INT64})
    return result
