"""`to_opset`, against ONNX Runtime's results in the old opset."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

from tests.graph.models import NESTED, X, net, outputs, refused

MODERN = """g (float[N,4] x) => (float[N,2] y, int64[1] n)
    <float[4] scale = {1, 2, 3, 4}, int64[1] last = {-1}, int64[2] to = {-1, 4}> {
    [norm] a = LayerNormalization(x, scale)
    b = Gelu(a)
    [mean] m = ReduceMean(b, last)
    c = Sub(b, m)
    d = Reshape<allowzero=1>(c, to)
    e, f = Split<axis=1, num_outputs=2>(d)
    y = Mul(e, f)
    n = Shape<start=1>(y)
}"""
OLD = """g (float[N,4] x) => (float[N,2,2] y) <int64[3] to = {0, 2, 2}> {
    a = Clip<min=-1.0>(x) b = Reshape(a, to) [soft] c = Softmax(b)
    d = Pad<pads=[0,0,1,0,0,0]>(c) y = Slice<starts=[0], ends=[2], axes=[2]>(d)
}"""
FUNCTIONS = """g (float[N,4] x) => (float[N,1] y) { a = my.Flip(x) y = my.Mean<keep=1>(a) }
<domain: "my", opset_import: ["": 13]> Flip (v) => (w) { w = Neg(v) }
<domain: "my", opset_import: ["": 13]> Mean <keep> (v) => (w)
    { w = ReduceMean<axes=[1], keepdims: int = @keep>(v) }"""


@pytest.mark.parametrize(
    ("text", "old", "new", "ir_version"),
    [(MODERN, 20, 23, 11), (MODERN, 20, 17, 8), (MODERN, 20, 12, 7), (OLD, 9, 21, 10)],
    ids=["up", "down", "far down", "far up"],
)
def test_results_names_and_metadata_stay(text, old, new, ir_version):
    edited = net(text, opset=old)
    edited.metadata["labels"] = "cat"
    expected, names = outputs(edited, x=X), {node.name for node in edited.ir.graph}
    edited.to_opset(new)
    assert (edited.opset, edited.to_proto().ir_version) == (new, ir_version)
    assert edited.metadata == {"labels": "cat"}
    assert names <= {node.name for node in edited.ir.graph}
    for name, array in outputs(edited, x=X).items():
        assert_allclose(array, expected[name], atol=1e-5)


def test_bodies_and_functions():
    nested = net(
        NESTED.replace("Add(sum, h)", "ReduceMax<axes=[1]>(sum) more = Add(top, h)").replace(
            "[grow] more", "top"
        ),
        opset=13,
    )
    expected = outputs(nested, x=X, flag=False)["y"]
    nested.to_opset(19)
    assert_allclose(outputs(nested, x=X, flag=False)["y"], expected)
    calling = net(FUNCTIONS, opset=13, imports=', "my": 1')
    calling.to_opset(18)
    assert [function.name for function in calling.to_proto().functions] == ["Flip"]
    assert_allclose(outputs(calling, x=X)["y"], -X.mean(1, keepdims=True))


def test_what_cannot_be_converted_is_refused():
    padded = net(
        'g (float[4] x) => (float[6] y) <int64[2] p = {1, 1}> { [pad] y = Pad<mode="wrap">(x, p) }',
        opset=19,
    )
    for opset, message in (
        (18, "node 'pad'.*mode='wrap'"),
        (99, "from 7 to"),
        ("21", "whole number"),
    ):
        with refused(padded, message):
            padded.to_opset(opset)
    with refused(bits := net("g (int32[4] x) => (int32[4] y) { [n] y = BitwiseNot(x) }"), "'n'"):
        bits.to_opset(17)
    with refused(whole := net("g (int32[4] x) => (int32[4] y) { [r] y = Relu(x) }"), "name: r"):
        whole.to_opset(13)


def test_a_conversion_that_changes_an_output_is_refused(monkeypatch):
    convert = onnx.version_converter.convert_version

    def faulty(model, opset):
        result = convert(model, opset)
        for node in result.graph.node:
            node.op_type = node.op_type.replace("Softmax", "LogSoftmax")
        return result

    monkeypatch.setattr(onnx.version_converter, "convert_version", faulty)
    with refused(edited := net(OLD, opset=9), "output 'y' would change"):
        edited.to_opset(13)


def test_a_net_that_cannot_be_run_is_converted_with_a_warning():
    text = "g (float[N,4] x) => (float[N,1] y) { a = my.Op(x) y = ReduceSum<axes=[1]>(a) }"
    edited = net(text, opset=11, imports=', "my": 1')
    with pytest.warns(UserWarning, match="not checked by running"):
        edited.to_opset(13)
    assert np.array_equal(edited.weight(edited.producer("y").inputs[1]), [1])
