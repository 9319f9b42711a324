"""A model that is written a weight at a time has the bytes that protobuf gives."""

import tracemalloc

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from netwright._onnx import storage
from netwright.exporter._write import _one_file


def test_the_bytes_are_those_of_protobuf(tmp_path):
    values = np.arange(2**21)
    arrays = {"small": values[:3], "stored": values.astype(np.float32)}
    weights = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    output = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [len(values)])
    graph = helper.make_graph([helper.make_node("Neg", ["stored"], ["y"])], "g", [], [output])
    graph.initializer.extend(weights)
    source = helper.make_model(graph, doc_string="A model")
    helper.set_model_props(source, {"after": "the graph"})
    onnx.save(source, tmp_path / "source.onnx", save_as_external_data=True)

    model = storage.read(tmp_path / "source.onnx")
    for number in range(8):
        dtype = ir.DataType.UINT4 if number else ir.DataType.UINT8
        codes = (np.arange(2**21 + 1) % (number + 2)).astype(dtype.numpy())
        tensor = ir.Tensor(codes, dtype, doc_string="Codes", metadata_props={"n": str(number)})
        model.graph.register_initializer(ir.val(f"codes{number}", const_value=tensor))
    expected = storage.inlined(model).SerializeToString(deterministic=True)

    tracemalloc.start()
    size = _one_file.write(model, tmp_path / "model.onnx")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (tmp_path / "model.onnx").read_bytes() == expected
    assert peak < size / 2
