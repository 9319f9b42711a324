"""The guards of a trace: the conditions on input sizes under which its graph is right.

Tracing follows one path. The module's own code chooses it by comparing sizes, and operators add
what their shape rules assumed. An ONNX graph has no guards, so all of them are read out here.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import sympy
import torch
from sympy.logic.boolalg import Boolean
from torch import Tensor
from torch.export import ExportedProgram
from torch.overrides import has_torch_function

from netwright._private.torch.export import assumptions, formula_of
from netwright.exporter._capture._torch._evaluation import substituting
from netwright.exporter._capture._torch._sizes._axes import Axis, Sizes, fixed_size


@dataclass
class Guards:
    """Conditions on the symbols of axes: from the module's `own` code, and from its `operators`."""

    own: list[Boolean]
    operators: list[Boolean]

    def broken(self, sizes: Sizes) -> list[Boolean]:
        return [guard for guard in (*self.own, *self.operators) if not holds(guard, sizes)]

    def pins(self, axis: Axis, sizes: Sizes) -> bool:
        """Say whether the trace took an axis's size for a constant."""
        return sympy.Eq(axis.symbol, sizes[axis.symbol]) in self.operators

    def require_dynamic(self, axes: Sequence[Axis], sizes: Sizes) -> None:
        for axis in axes:
            if axis.required and sizes[axis.symbol] != 1 and self.pins(axis, sizes):
                raise fixed_size(axis, sizes[axis.symbol])

    @cached_property
    def ties(self) -> dict[Boolean, tuple[sympy.Symbol, sympy.Expr]]:
        """Return the guards by which operators give one size as a formula of others."""
        return {
            guard: (size, formula)
            for guard in self.operators
            if isinstance(guard, sympy.Eq)
            for size, formula in (guard.args[::-1], guard.args)
            if size.is_Symbol and formula.free_symbols and not formula.has(size)
            if not formula.atoms(sympy.Function)
        }


def holds(guard: Boolean, sizes: Sizes) -> bool:
    try:
        return bool(evaluated(guard, sizes))
    except (ZeroDivisionError, AssertionError, TypeError):  # it is undefined at these sizes
        return False


def evaluated(formula: sympy.Basic, sizes: Sizes) -> sympy.Basic:
    return formula.xreplace(
        {symbol: sympy.Integer(sizes[symbol]) for symbol in formula.free_symbols}
    )


class Recorder:
    """Answers the module's questions about sizes as they are at `sizes`, and notes each answer.

    Torch does not learn the answers. So no size becomes a constant, paths that compute the same
    give the same nodes, and a path for huge inputs can be traced on small ones.
    """

    def __init__(self, axes: Sequence[Axis], sizes: Sizes) -> None:
        self._axes = axes
        self._sizes = sizes
        self._own: list[Boolean] = []

    @contextmanager
    def recording(self, tensors: Sequence[Tensor]) -> Iterator[None]:
        self._dims = {axis.symbol: tensors[axis.input].shape[axis.number] for axis in self._axes}
        self._symbols = {
            formula_of(dim): symbol
            for symbol, dim in self._dims.items()
            if not isinstance(dim, int)
        }
        ask_torch = torch.SymBool.__bool__

        def answer(question: torch.SymBool) -> bool:
            condition = formula_of(question).xreplace(self._symbols)
            is_in_operator = not has_torch_function(tensors)  # those run with the modes off
            if is_in_operator or not condition.free_symbols <= self._sizes.keys():
                return bool(ask_torch(question))  # type: ignore[no-untyped-call]
            truth = holds(condition, self._sizes)
            self._own.append(condition if truth else sympy.Not(condition))
            return truth

        with substituting() as substitute:
            substitute(torch.SymBool, "__bool__", answer)
            yield

    def guards(self, program: ExportedProgram) -> Guards:
        """Return all guards, once the program has been traced and decomposed."""
        assumed = assumptions(self._dims.values())
        if len(list(program.graph_module.children())) == 0:  # torch.cond's code is traced unseen
            assumed = [guard for guard in assumed if not _is_about_layout(guard)]
        assumed += [sympy.Ne(formula_of(size), 1) for size in _unsqueezed_sizes(program)]
        formulas = {symbol: formula_of(dim) for symbol, dim in self._dims.items()}
        # Where torch merged symbols, the first of their axes stands for all.
        firsts = {f: symbol for symbol, f in reversed(formulas.items()) if f.is_Symbol}
        merged = {symbol: firsts.get(f, symbol) for symbol, f in formulas.items()}
        renamed = merged | {old: merged[symbol] for old, symbol in self._symbols.items()}
        own = [guard.xreplace(renamed) for guard in self._own]
        operators = [guard.xreplace(renamed) for guard in assumed]
        operators += [sympy.Eq(symbol, f.xreplace(renamed)) for symbol, f in formulas.items()]
        return Guards(self._on_inputs(own), self._on_inputs(operators))

    def _on_inputs(self, guards: Sequence[Boolean]) -> list[Boolean]:
        """Leave out what is always true, and assertions on sizes that depend on values."""
        distinct = dict.fromkeys(guards)
        return [g for g in distinct if g.free_symbols and g.free_symbols <= self._sizes.keys()]


def _is_about_layout(guard: Boolean) -> bool:
    """Tell an operator's guard against a special case, which its general rule covers too.

    Whether a tensor is contiguous, for one, depends on which of its sizes are 0 or 1.
    """
    if isinstance(guard, sympy.Lt | sympy.Gt):
        return guard.lts in (0, 1)
    if isinstance(guard, sympy.Le | sympy.Ge):
        return guard.lts in (0, 1, 2)
    return isinstance(guard, sympy.Ne)


def _unsqueezed_sizes(program: ExportedProgram) -> Iterator[torch.SymInt]:
    """Yield the sizes that `squeeze` kept, and would drop if they were 1."""
    for node in program.graph.nodes:
        if getattr(node.target, "overloadpacket", None) is torch.ops.aten.squeeze:
            tensor, *dims = node.args
            shape = tensor.meta["val"].shape
            sizes = [shape[dim] for dim in dims] if dims else shape
            yield from (size for size in sizes if isinstance(size, torch.SymInt))
