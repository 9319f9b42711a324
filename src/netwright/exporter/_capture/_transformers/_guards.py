"""What `torch.export` assumed about sizes while it traced a step.

Where a model's code compares a length with a number, tracing follows one branch and records a
guard. The ONNX graph has no guards, so it would compute that branch at every length.
"""

from collections.abc import Mapping

import torch
from torch import Tensor


class Guards:
    def __init__(self, axes: Mapping[str, Mapping[int, str]]) -> None:
        self._axes = axes
        self._traced: Mapping[str, object] = {}

    def sizes(self, inputs: Mapping[str, Tensor]) -> dict[str, int]:
        """Return the size of each named axis. Call this first, in the function that is traced."""
        sizes: dict[str, int] = {}
        for name, axes in self._axes.items():  # one symbol for each size keeps shape code short
            for number, label in axes.items():
                size = inputs[name].shape[number]
                torch._check(size == sizes.setdefault(label, size))
        self._traced = sizes
        return sizes

    def hold(self, **sizes: int) -> bool:
        """Say whether the model runs the traced code at these sizes. Others stay as traced."""
        nodes = {label: s.node for label, s in self._traced.items() if isinstance(s, torch.SymInt)}
        if not nodes:  # torch fell back to its strict tracer, which hides the symbols
            return True
        values = {node.expr: sizes.get(label, node.hint) for label, node in nodes.items()}
        shapes = next(iter(nodes.values())).shape_env
        # A bound on one size is kept as its range, and any other condition as an expression.
        if any(size not in shapes.bound_sympy(symbol) for symbol, size in values.items()):
            return False
        conditions = (shapes.replace(guard).subs(values) for guard in shapes.get_axioms())
        return all(condition for condition in conditions if not condition.free_symbols)
