"""ONNX files built node by node, so that a test decides how each layer is spelled."""

import numpy as np
import onnx
from onnx import helper, numpy_helper


class Graph:
    """`g.Relu(x)` adds a node, and an array among its inputs becomes a weight."""

    def __init__(self, opset=18):
        self.opset, self.nodes, self.weights, self.rng = opset, [], [], np.random.default_rng(0)

    def __getattr__(self, op_type):
        def add(*inputs, **attributes):
            names = [item if isinstance(item, str) else self.weight(item) for item in inputs]
            output = f"t{len(self.nodes)}"
            self.nodes.append(helper.make_node(op_type, names, [output], **attributes))
            return output

        return add

    def weight(self, array, name=None):
        array = np.asarray(array)
        array = array.astype(np.float32) if array.dtype == float else array
        self.weights.append(numpy_helper.from_array(array, name or f"w{len(self.weights)}"))
        return self.weights[-1].name

    def random(self, *shape):
        fan_in = np.prod(shape[1:]) if len(shape) > 2 else shape[0]
        return self.rng.standard_normal(shape) / fan_in**0.5

    def conv(self, x, filters, channels, *kernel, name=None, **attributes):
        if "auto_pad" not in attributes:
            attributes.setdefault("pads", [size // 2 for size in kernel] * 2)
        weight = self.weight(self.random(filters, channels, *kernel), name)
        return self.Conv(x, weight, self.random(filters), **attributes)

    def save(self, path, inputs, *outputs):
        """`inputs` has each input's shape. One named `ids` is int64."""
        given = [
            helper.make_tensor_value_info(n, 7 if n == "ids" else 1, s) for n, s in inputs.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self.nodes, "net", given, results, self.weights)
        opsets = [helper.make_opsetid("", self.opset)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=8)
        onnx.save(onnx.shape_inference.infer_shapes(model, strict_mode=True), path)
        return path


def normal(*shape, count=8, seed=1):
    rng = np.random.default_rng(seed)
    return [{"x": rng.standard_normal(shape, np.float32)} for _ in range(count)]


def distance(expected, actual):
    """Return the worst output's relative L2 distance."""
    assert [array.shape for array in expected] == [array.shape for array in actual]
    pairs = zip(expected, actual, strict=True)
    return max(np.linalg.norm(e - a) / np.linalg.norm(e) for e, a in pairs)


def batch_norm(g, x, channels):
    scale = g.rng.uniform(0.05, 2, channels) * g.rng.choice([-1, 1], channels)
    scale[0] = 0  # a dead filter, whose bias is all there is
    spread = g.rng.uniform(0.5, 2, channels)
    return g.BatchNormalization(x, scale, g.random(channels), g.random(channels), spread)


def residual(g):
    x = g.Relu(batch_norm(g, g.conv("x", 32, 16, 3, 3), 32))
    x = g.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2])
    for _ in range(2):
        x = g.Relu(g.Add(x, g.conv(g.Relu(g.conv(x, 32, 32, 3, 3)), 32, 32, 1, 1)))
    return g.conv(g.GlobalAveragePool(x), 40, 32, 1, 1)
