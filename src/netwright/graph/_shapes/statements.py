"""What the user says that a constant is: fixed, or a formula in the names of the free axes."""

import ast
import operator
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

import numpy as np
import onnx_ir as ir

from netwright._onnx.rewrite import Rewriter
from netwright._onnx.walk import constant_of, dims_of, name_of, reads
from netwright._wording import suggestion
from netwright.errors import GraphError
from netwright.graph._shapes.runner import NodeRunner

Statements = Mapping[str, str | Sequence[int | str]]

FIXED = "fixed"
_OPERATORS = {
    ast.Add: ("Add", operator.add),
    ast.Sub: ("Sub", operator.sub),
    ast.Mult: ("Mul", operator.mul),
    ast.Div: ("Div", operator.truediv),
    ast.FloorDiv: ("Div", operator.floordiv),
    ast.Pow: ("Pow", operator.pow),
}


def is_named(name: str, patterns: Sequence[str]) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


def apply(
    model: ir.Model, statements: Statements, axes: Mapping[str, tuple[ir.Value, int]]
) -> list[str]:
    """Compute each constant that has a formula. Return the names that are beyond doubt now.

    Needs: the fixed axes of inputs, by their new names. Changes: the model, in place.
    """
    with Rewriter(model) as op:
        names = [*op.index.values, *op.index.nodes]
        for pattern in statements:
            if not any(is_named(name, [pattern]) for name in names):
                raise GraphError(
                    f"constants has {pattern!r}, which it lacks. {suggestion(pattern, names)}"
                )
        formulas = {key: formula for key, formula in statements.items() if formula != FIXED}
        for pattern, formula in formulas.items():
            _replace(op, pattern, formula, axes)
    return [*(statements.keys() - formulas.keys()), *op.values]


def _replace(
    op: Rewriter, pattern: str, formula: object, axes: Mapping[str, tuple[ir.Value, int]]
) -> None:
    """Replace the constants of that name, or those of the nodes of that name."""
    try:
        tree = ast.parse(str(formula).replace("'", "").strip(), mode="eval").body
        items = tree.elts if isinstance(tree, ast.List | ast.Tuple) else [tree]
        values, numbers = zip(*(_build(op, item, axes) for item in items), strict=True)
    except (SyntaxError, ValueError, ArithmeticError):
        raise GraphError(
            f"constants has {formula!r} for {pattern!r}. Give {FIXED!r}, or a formula or a list of "
            f"them, of numbers, + - * / // ** and the axes that this call names: {list(axes)}."
        ) from None
    runner = NodeRunner(op.index.model)
    is_used = False
    for node in list(op.index.places):
        for old in dict.fromkeys(filter(None, node.inputs)):
            is_chosen = is_named(name_of(old), [pattern]) or is_named(name_of(node), [pattern])
            array = _contents(old, runner) if is_chosen else None
            if array is None or array.size != len(numbers):
                continue
            if np.allclose(array.ravel(), numbers, rtol=1e-3 if array.itemsize == 2 else 1e-6):
                new = op.Reshape(op.Concat(*values, axis=0), np.array(array.shape, np.int64))
                op.replace(old, op.Cast(new, to=array.dtype), [node])
                is_used = True
    if not is_used:
        raise GraphError(
            f"constants has {formula!r} for {pattern!r}, which is {list(numbers)} at the old size, "
            "but no constant of that name or node holds that. Correct the formula."
        )


def _build(
    op: Rewriter, tree: ast.expr, axes: Mapping[str, tuple[ir.Value, int]]
) -> tuple[ir.Value, float]:
    """Return a formula as a vector of one float64, and what it is at the old size."""
    match tree:
        case ast.Constant(int() | float() as number):
            return op.constant(np.array([number], np.float64)), number
        case ast.Name(name) if name in axes:
            value, axis = axes[name]
            size = op.Cast(op.Gather(op.Shape(value), [axis]), to="float64")
            return size, int(dims_of(value)[axis] or 0)
        case ast.UnaryOp(ast.USub(), operand):
            return _build(op, ast.BinOp(ast.Constant(0), ast.Sub(), operand), axes)
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            a, x = _build(op, left, axes)
            b, y = _build(op, right, axes)
            kind, function = _OPERATORS[type(sign)]
            result = op.apply(kind, a, b)
            if isinstance(sign, ast.FloorDiv):
                result = op.Floor(result)
            return result, float(function(float(x), y))
    raise ValueError(tree)


def _contents(value: ir.Value, runner: NodeRunner) -> np.ndarray | None:
    """Return a tensor that is computed from constants alone."""
    if (tensor := constant_of(value)) is not None:
        return tensor.numpy()
    if (node := value.producer()) is None:
        return None
    operands = {}
    for source in reads(node):
        operands[source] = _contents(source, runner)
        if operands[source] is None:
            return None
    return np.asarray(runner.run(node, operands)[node.outputs.index(value)])
