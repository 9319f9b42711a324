"""Passes over a whole model. Each says what it needs and what it changes."""

from collections.abc import Iterable

import onnx_ir as ir

from netwright._onnx.walk import copy_model, name_of, prune, seed_random

__all__ = ["prune", "seed_random", "with_outputs"]


def with_outputs(model: ir.Model, tensors: Iterable[str | ir.Value]) -> ir.Model:
    """Return a pruned copy whose outputs are these tensors, each once. It keeps every input.

    Needs: tensors of the main graph, or their names. Changes: nothing.
    """
    copy = copy_model(model)
    values = ir.convenience.create_value_mapping(copy.graph, include_subgraphs=False)
    names = dict.fromkeys(t if isinstance(t, str) else name_of(t) for t in tensors)
    copy.graph.outputs[:] = [values[name] for name in names]
    prune(copy)
    return copy
