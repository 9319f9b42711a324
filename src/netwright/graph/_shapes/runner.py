"""Run single nodes on ONNX Runtime. Weights are fed too, so similar nodes share a session."""

from collections.abc import Mapping

import numpy as np
import onnx
import onnx_ir as ir

from netwright._onnx import inference
from netwright._onnx.runtime import Session
from netwright._onnx.walk import bodies, name_of

# Each session has its own threads, so only these get more than one.
_HEAVY = ("Conv", "ConvTranspose", "MatMul", "Gemm", "Attention")


class NodeRunner:
    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._sessions: dict[bytes, Session] = {}

    def run(self, node: ir.Node, operands: Mapping[ir.Value, object]) -> list[object]:
        """Return a node's outputs, given all that it reads. A failure is a `GraphError`."""
        proto = ir.serde.serialize_node(node)
        has_bodies = bool(bodies(node))
        names = {v: name_of(v) if has_bodies else f"i{n}" for n, v in enumerate(operands)}
        if not has_bodies:
            proto.input[:] = [names[value] if value is not None else "" for value in node.inputs]
            proto.output[:] = [name and f"o{n}" for n, name in enumerate(proto.output)]
        for field in ("name", "doc_string", "metadata_props"):
            proto.ClearField(field)
        graph = onnx.GraphProto(name="node", node=[proto])
        for value, data in operands.items():
            graph.input.add(name=names[value], type=_type(value, data, with_rank=has_bodies))
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in proto.output if name)
        if (key := graph.SerializeToString()) not in self._sessions:
            model = onnx.ModelProto(ir_version=max(self._model.ir_version, 4), graph=graph)
            model.opset_import.extend(inference.opset_ids(self._model))
            if has_bodies or node.op_identifier() in self._model.functions:
                functions = self._model.functions.values()
                model.functions.extend(map(ir.serde.serialize_function, functions))
            threads = None if node.op_type in _HEAVY else 1
            self._sessions[key] = Session(model, optimise=False, threads=threads)
        results = self._sessions[key].run({names[v]: data for v, data in operands.items()})
        return [results.get(name) for name in proto.output]


def _type(value: ir.Value, data: object, *, with_rank: bool) -> onnx.TypeProto:
    if isinstance(data, np.ndarray):
        dtype = (
            ir.DataType.STRING if data.dtype.kind in "OSU" else ir.DataType.from_numpy(data.dtype)
        )
        return onnx.helper.make_tensor_type_proto(dtype, [None] * data.ndim if with_rank else None)
    if isinstance(data, list) and value.type is None:
        first = data[0] if data else np.empty(0, np.float32)
        return onnx.helper.make_sequence_type_proto(_type(value, first, with_rank=False))
    return inference.declared_type(value)
