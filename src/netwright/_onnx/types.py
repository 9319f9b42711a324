"""What is known of each tensor's type and shape, and keeping the declared ones true.

The knowledge is kept beside the model, so that asking changes nothing and files do not grow.
"""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from netwright._onnx import feeds as _feeds
from netwright._onnx import inference
from netwright._onnx.index import Index
from netwright._onnx.passes import prune
from netwright._onnx.proto import maps
from netwright._onnx.runtime import Session
from netwright._onnx.walk import bodies, constant_of, copy_model, name_of, nested_graphs, values_of
from netwright.errors import GraphError

_UNKNOWN = "unk__"  # how inference names a size that it does not know


class Types:
    def __init__(self, index: Index) -> None:
        self._index = index
        self.model = index.model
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
                dim.dim_param = f"{_UNKNOWN}n{next(self._symbols)}"
        return found

    def note(self, value: ir.Value, found: onnx.TypeProto) -> None:
        self._known[value] = found

    def snapshot(self) -> Callable[[], None]:
        """Return a function that puts back what is declared and known now."""
        declared = [(v, v.type, v.shape) for v in self._index.values.values()]
        known = dict(self._known)

        def put_back() -> None:
            self._known = known
            for value, kind, shape in declared:
                value.type = kind
                value.shape = shape

        return put_back

    def infer_once(self) -> None:
        if self.is_strict is not None:
            return
        for self.is_strict in (True, False):
            with contextlib.suppress(*inference.InferenceErrors):
                inferred = inference.infer(self.model, strict=self.is_strict)
                values = self._index.values
                self._known |= {values[n]: found for n, found in inferred.items() if n in values}
                return

    def declare(self, values: Iterable[ir.Value]) -> None:
        """Give values the types that inputs and outputs need, or refuse and change nothing."""
        found = {value: to_ir(self.of(value)) for value in values}
        self._complete(found, found)
        for value, (kind, shape) in found.items():
            value.type = kind
            value.shape = shape

    def recheck(self, readers: Iterable[ir.Node], old: onnx.TypeProto, new: onnx.TypeProto) -> None:
        """Follow a change of type through the net: update what is declared, or refuse.

        `infer_once` must have run before the change.
        """
        model = self.model
        stale = self._downstream(readers)
        (old_kind, old_shape) = to_ir(old)
        (new_kind, new_shape) = to_ir(new)
        same_dtype = old_kind is not None and old_kind == new_kind
        same_rank = old_shape is None or new_shape is None or len(old_shape) == len(new_shape)
        try:
            inferred = reinferred(model, stale, strict=bool(self.is_strict), keep_dtypes=same_dtype)
        except GraphError as error:
            raise GraphError(_misfit(old, new, str(error))) from None
        updates = {value: to_ir(inferred.get(value, onnx.TypeProto())) for value in stale}
        outputs = [value for value in model.graph.outputs if value in updates]
        for value in outputs:
            if updates[value][1] is None and value.shape is not None and same_rank:
                updates[value] = updates[value][0], ir.Shape([None] * len(value.shape))
        # Inference stops reporting errors at an operator that it does not know.
        if not same_dtype and (not self.is_strict or not _has_only_known_operators(model)):
            try:
                Session(_exposing(model, model.graph.outputs, updates), optimise=False)
            except GraphError as error:
                raise GraphError(_misfit(old, new, str(error))) from None
        self._complete(updates, outputs)
        for value, (kind, shape) in updates.items():
            if value.type is not None or value.is_graph_output():
                value.type = kind
                value.shape = shape
        self._known = inferred

    def _downstream(self, readers: Iterable[ir.Node]) -> dict[ir.Value, None]:
        stale: dict[ir.Value, None] = {}
        pending = list(readers)
        seen = set()
        for node in pending:
            if node in seen:
                continue
            seen.add(node)
            if node.graph in self._index.owners:
                pending.append(self._index.owners[node.graph])
            changed = list(node.outputs)
            for body in bodies(node):  # a loop's counter and condition never change
                changed += list(body.inputs)[2 if node.op_type == "Loop" else 0 :]
            for value in changed:
                stale[value] = None
                pending += value.consumers()
        return stale

    def _complete(self, types: "Declarations", ends: Collection[ir.Value]) -> None:
        """Ask ONNX Runtime for the dtypes and ranks of `ends` that inference left open."""
        lacking = [v for v in ends if types[v][0] is None or _lacks_rank(*types[v])]
        if not lacking:
            return
        model = _exposing(self.model, lacking, types)
        with contextlib.suppress(GraphError):
            session = Session(model, optimise=False)
            for value, output in zip(lacking, session.outputs, strict=True):
                if output.type.startswith("tensor(") and types[value][0] is None:
                    types[value] = ir.TensorType(ir.DataType[output.type[7:-1].upper()]), None
            feeds = _feeds.Recipe().batch(model, np.random.default_rng(0))
            results = {} if feeds is None else session.run(feeds)
            for value in lacking:
                if isinstance(array := results.get(name_of(value)), np.ndarray):
                    types[value] = types[value][0], ir.Shape([None] * array.ndim)
        if untyped := [value.name for value in lacking if types[value][0] is None]:
            raise GraphError(
                f"neither ONNX nor ONNX Runtime can tell the type of {untyped}, which an input or "
                "output must state. Set its `dtype` and `shape` through net.ir first."
            )


Declaration = tuple[ir.TypeProtocol | None, ir.Shape | None]
Declarations = dict[ir.Value, Declaration]


def to_ir(found: onnx.TypeProto) -> Declaration:
    kind, shape = maps.from_proto(found)
    if shape is not None:
        shape = ir.Shape([None if str(dim).startswith(_UNKNOWN) else dim for dim in shape])
    return kind, shape


def text(found: onnx.TypeProto) -> str:
    kind, shape = to_ir(found)
    return _feeds.type_text(ir.Value(type=kind, shape=shape))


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
    copy = copy_model(model)
    values = ir.convenience.create_value_mapping(copy.graph)
    for value, (kind, shape) in types.items():
        if (twin := values.get(name_of(value))) is not None:
            twin.type = kind
            twin.shape = shape
    copy.graph.outputs[:] = [values[name_of(value)] for value in outputs]
    prune(copy)
    return copy


def _has_only_known_operators(model: ir.Model) -> bool:
    return all(
        onnx.defs.has(node.op_type, node.domain) or node.op_identifier() in model.functions
        for graph in nested_graphs(model.graph)
        for node in graph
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
    for value in stale:
        node = value.producer()
        if node is None or node.op_type != "Conv" or node.domain:
            continue
        image, weight = (types.get(v) if v else None for v in node.inputs[:2])
        dims = [found.tensor_type.shape.dim for found in (image, weight) if found is not None]
        if len(dims) == 2 and all(len(dim) > 1 and dim[1].dim_value for dim in dims):
            expected = dims[1][1].dim_value * node.attributes.get_int("group", 1)
            if dims[0][1].dim_value != expected:
                raise GraphError(
                    f"node {node.name!r} takes {expected} channels, not {dims[0][1].dim_value}"
                )
    return types


def _misfit(old: onnx.TypeProto, new: onnx.TypeProto, problem: str) -> str:
    return (
        f"a tensor that was {text(old)} would be {text(new)}, which does not fit further on: "
        f"{problem}. Cast or reshape it back, or change those nodes first."
    )
