"""What is known of each tensor's type and shape, and keeping the declared ones true.

The knowledge is kept beside the model, so that asking changes nothing and files do not grow.
"""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from netwright._onnx import feeds, inference, type_names
from netwright._onnx.index import Index
from netwright._onnx.passes import with_outputs
from netwright._onnx.proto import maps
from netwright._onnx.runtime import Session
from netwright._onnx.walk import bodies, constant_of, name_of, values_of
from netwright.errors import GraphError

Declaration = tuple[ir.TypeProtocol | None, ir.Shape | None]
Declarations = dict[ir.Value, Declaration]


class Types:
    def __init__(self, index: Index) -> None:
        self.index = index
        self._known: dict[ir.Value, onnx.TypeProto] = {}
        self._symbols = itertools.count()
        # None until inferred; False for a model that fails strict inference as it stands.
        self.is_strict: bool | None = None

    def of(self, value: ir.Value) -> onnx.TypeProto:
        """Return a value's type, empty if unknown. Each unknown size gets a name of its own."""
        if (tensor := constant_of(value)) is not None:
            return inference.tensor_type(tensor)
        if value not in self._known and (value.type is None or value.shape is None):
            self.infer_once()
        if value not in self._known:
            self._known[value] = inference.declared_type(value)
        found = self._known[value]
        for dim in found.tensor_type.shape.dim:
            if not dim.WhichOneof("value"):
                dim.dim_param = f"{type_names.UNKNOWN}n{next(self._symbols)}"
        return found

    def note(self, value: ir.Value, found: onnx.TypeProto) -> None:
        self._known[value] = found

    def snapshot(self) -> Callable[[], None]:
        """Return a function that puts back what is declared and known now."""
        declared = {value: (value.type, value.shape) for value in self.index.values.values()}
        known = dict(self._known)

        def put_back() -> None:
            self._known = known
            _declare(declared)

        return put_back

    def infer_once(self) -> None:
        if self.is_strict is not None:
            return
        for self.is_strict in (True, False):
            with contextlib.suppress(*inference.InferenceErrors):
                inferred = inference.infer(self.index.model, strict=self.is_strict)
                values = self.index.values
                self._known |= {values[n]: found for n, found in inferred.items() if n in values}
                return

    def declare(self, values: Iterable[ir.Value]) -> None:
        """Give values the types that inputs and outputs need, or refuse and change nothing."""
        found = {value: to_ir(self.of(value)) for value in values}
        self._complete(found, found)
        _declare(found)

    def recheck(self, readers: Iterable[ir.Node], old: onnx.TypeProto, new: onnx.TypeProto) -> None:
        """Follow a change of type through the net: update what is declared, or refuse.

        `infer_once` must have run before the change.
        """
        model = self.index.model
        stale = self._downstream(readers)
        old_kind, old_shape = to_ir(old)
        new_kind, new_shape = to_ir(new)
        same_dtype = old_kind is not None and old_kind == new_kind
        same_rank = old_shape is None or new_shape is None or len(old_shape) == len(new_shape)
        outputs = [value for value in model.graph.outputs if value in stale]
        try:
            inferred = reinferred(model, stale, strict=bool(self.is_strict), keep_dtypes=same_dtype)
            updates = {value: to_ir(inferred.get(value, onnx.TypeProto())) for value in stale}
            for value in outputs:
                if updates[value][1] is None and value.shape is not None and same_rank:
                    updates[value] = updates[value][0], ir.Shape([None] * len(value.shape))
            # Inference stops reporting errors at an operator that it does not know.
            if not same_dtype and not (self.is_strict and _has_only_known_operators(model)):
                Session(_exposing(model, model.graph.outputs, updates), optimise=False)
        except GraphError as error:
            raise GraphError(
                f"a tensor that was {type_names.text(old)} would be {type_names.text(new)}, which "
                f"does not fit further on: {error}. Cast or reshape it back, or change those nodes "
                "first."
            ) from None
        self._complete(updates, outputs)
        _declare({v: updates[v] for v in stale if v.type is not None or v.is_graph_output()})
        self._known = inferred

    def _downstream(self, readers: Iterable[ir.Node]) -> dict[ir.Value, None]:
        stale: dict[ir.Value, None] = {}
        pending = list(readers)
        seen = set()
        for node in pending:
            if node in seen:
                continue
            seen.add(node)
            if node.graph in self.index.owners:
                pending.append(self.index.owners[node.graph])
            changed = list(node.outputs)
            for body in bodies(node):  # a loop's counter and condition never change
                changed += list(body.inputs)[2 if node.op_type == "Loop" else 0 :]
            for value in changed:
                stale[value] = None
                pending += value.consumers()
        return stale

    def _complete(self, types: Declarations, ends: Collection[ir.Value]) -> None:
        """Ask ONNX Runtime for the dtypes and ranks of `ends` that inference left open."""
        lacking = [v for v in ends if types[v][0] is None or _lacks_rank(*types[v])]
        if not lacking:
            return
        model = _exposing(self.index.model, lacking, types)
        with contextlib.suppress(GraphError):
            session = Session(model, optimise=False)
            for value, output in zip(lacking, session.outputs, strict=True):
                if output.type.startswith("tensor(") and types[value][0] is None:
                    types[value] = ir.TensorType(ir.DataType[output.type[7:-1].upper()]), None
            batch = feeds.Recipe().batch(model, np.random.default_rng(0))
            results = {} if batch is None else session.run(batch)
            for value in lacking:
                if isinstance(array := results.get(name_of(value)), np.ndarray):
                    types[value] = types[value][0], ir.Shape([None] * array.ndim)
        if untyped := [value.name for value in lacking if types[value][0] is None]:
            raise GraphError(
                f"neither ONNX nor ONNX Runtime can tell the type of {untyped}, which an input or "
                "output must state. Set its `dtype` and `shape` through net.ir first."
            )


def to_ir(found: onnx.TypeProto) -> Declaration:
    kind, shape = maps.from_proto(found)
    if shape is not None:
        shape = ir.Shape(
            [None if str(dim).startswith(type_names.UNKNOWN) else dim for dim in shape]
        )
    return kind, shape


def _declare(declarations: Declarations) -> None:
    for value, declaration in declarations.items():
        value.type, value.shape = declaration


def contradict(a: Declaration, b: Declaration) -> bool:
    """Say whether no tensor could have both types."""
    if a[0] is not None and b[0] is not None and a[0] != b[0]:
        return True
    if a[1] is None or b[1] is None:
        return False
    pairs = zip(a[1], b[1], strict=False)
    sizes_differ = any(isinstance(x, int) and isinstance(y, int) and x != y for x, y in pairs)
    return sizes_differ or len(a[1]) != len(b[1])


def _lacks_rank(kind: ir.TypeProtocol | None, shape: ir.Shape | None) -> bool:
    return isinstance(kind, ir.TensorType) and shape is None


def _exposing(model: ir.Model, outputs: Sequence[ir.Value], types: Declarations) -> ir.Model:
    """Return a copy with other outputs and declarations."""
    copy = with_outputs(model, outputs)
    by_name = {value.name: declaration for value, declaration in types.items()}
    _declare({twin: by_name[twin.name] for twin in values_of(copy.graph) if twin.name in by_name})
    return copy


def _has_only_known_operators(model: ir.Model) -> bool:
    return all(
        onnx.defs.has(node.op_type, node.domain) or node.op_identifier() in model.functions
        for node in model.graph.all_nodes()
    )


def reinferred(
    model: ir.Model, stale: Collection[ir.Value], *, strict: bool, keep_dtypes: bool
) -> dict[ir.Value, onnx.TypeProto]:
    """Return each tensor's type, whatever `stale` ones declare, or raise what does not fit."""
    try:
        by_name = inference.infer(model, strict=strict, stale=stale, keep_dtypes=keep_dtypes)
    except inference.InferenceErrors as error:
        raise GraphError(inference.reason(error)) from None
    types = {v: by_name[name_of(v)] for v in values_of(model.graph) if v.name in by_name}
    # Inference does not check that a convolution gets the channels that its weight expects.
    for node in filter(None, (value.producer() for value in stale)):
        if node.op_type != "Conv" or node.domain:
            continue
        given, own = (_channels(types, value) for value in node.inputs[:2])
        expected = own * node.attributes.get_int("group", 1)
        if given and expected and given != expected:
            raise GraphError(f"node {node.name!r} takes {expected} channels, not {given}")
    return types


def _channels(types: Mapping[Any, onnx.TypeProto], value: ir.Value | None) -> int:
    dims = types.get(value, onnx.TypeProto()).tensor_type.shape.dim
    return dims[1].dim_value if len(dims) > 1 else 0
