"""The call whose time counts: a float model, and the shapes of its tensors on a typical batch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from netwright._onnx.index import Index
from netwright._onnx.runtime import Session
from netwright._onnx.walk import copy_model, name_of
from netwright.errors import GraphError
from netwright.exporter._schemes._target import Target

# A tensor of unknown type that one of these writes may be a sequence, a map or an optional.
_CONTAINERS = ("Sequence", "Optional", "Map", "If", "Loop", "Identity")


@dataclass(frozen=True)
class Workload:
    model: ir.Model  # never changed
    batch: Callable[[], Mapping[str, object] | None]
    is_calibrated: bool  # whether there are samples to gather statistics on
    target: Target

    def shape(self, value: ir.Value | None) -> tuple[int, ...] | None:
        return None if value is None else self.shapes.get(name_of(value))

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The main graph's tensors by name. It is empty if the model cannot be run."""
        if (batch := self.batch()) is None:
            return {}
        copy = copy_model(self.model)
        graph = copy.graph
        index = Index(copy)
        values = [*graph.inputs, *(value for node in graph for value in node.outputs)]
        names = {index.fresh(f"{v.name}.shape"): v for v in values if v.name and _is_tensor(v)}
        nodes = [ir.node("Shape", [v], outputs=[ir.Value(name=n)]) for n, v in names.items()]
        graph.extend(nodes)
        graph.outputs[:] = [node.outputs[0] for node in nodes]
        try:
            found = Session(copy, optimise=False).run(batch)
        except GraphError:
            return {}
        return {name_of(names[name]): tuple(shape.tolist()) for name, shape in found.items()}


def _is_tensor(value: ir.Value) -> bool:
    if value.type is not None:
        return isinstance(value.type, ir.TensorType)
    node = value.producer()
    return node is not None and not any(word in node.op_type for word in _CONTAINERS)
