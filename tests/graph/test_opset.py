"""`to_opset`, against ONNX Runtime's results in the old opset."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import netwright as nw
from netwright._onnx.opset import converted
from netwright._onnx.opset.changes import RULES
from netwright.errors import GraphError
from tests.graph.models import NESTED, X, net, outputs, proto, refused
from tests.operator_cases import run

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


def test_made_up_inputs_can_refute_a_rule(monkeypatch):
    monkeypatch.setitem(RULES, "Softmax", ([13], lambda call: None))
    with refused(edited := net(OLD, opset=9), "output 'y' would change"):
        edited.to_opset(13)


def test_a_net_that_cannot_be_run_is_converted_all_the_same():
    text = "g (float[N,4] x) => (float[N,1] y) { a = my.Op(x) y = ReduceSum<axes=[1]>(a) }"
    edited = net(text, opset=11, imports=', "my": 1')
    edited.to_opset(13)
    assert np.array_equal(edited.weight(edited.producer("y").inputs[1]), [1])


CONSTANTS = """<float[4] up = {1, 1, 1.5, 2}, float[4] mixed = {1, 1, 0.6, 1.7}, float[0] none = {},
    float[2,4] boxes = {0, 0, 3, 4, 1, 1, 2, 3}, int64[2] images = {0, 1}, float[2] two = {2, -3},
    float[4] four = {1, 2, 3, 4}, int64[1,1,1,2] at = {3, 1}, float[1,1,1,2] new = {7, 8},
    int64[2] pads = {1, 2}, int64[1] last = {-1}, int64[1] k = {2}, int64[3] pairs = {2, 50, 2}>"""
ASYMMETRIC = 'coordinate_transformation_mode="asymmetric"'
CHANGED = [
    *((f"y = {name}Softmax<axis=1>(x)", 13, 9) for name in ("", "Log")),
    *((f"y = {name}max(x)", 11, 13) for name in ("Soft", "Hard")),
    ("y = Hardmax<axis=-2>(x)", 13, 12),
    ("y = Softmax(x)", 13, 10),
    ("y = RoiAlign<output_height=2, output_width=2>(x, boxes, images)", 10, 16),
    ('y = Upsample<mode="linear", scales=[1.0,1.0,1.5,2.0]>(x)', 7, 13),
    ("y = Upsample(x, up)", 9, 11),
    ("y = Resize(x, mixed)", 10, 18),
    ("s = Abs(mixed) y = Resize(x, s)", 10, 12),
    (f'y = Resize<{ASYMMETRIC}, nearest_mode="floor">(x, , up)', 13, 7),
    ('y = Resize<mode="cubic">(x, , mixed)', 18, 11),
    ("a, b, y = Split<axis=-1, num_outputs=3>(x)", 18, 10),
    ("a, y = Split<axis=0, num_outputs=2>(x)", 18, 13),
    ("y = GroupNormalization<num_groups=2>(x, two, two)", 18, 21),
    ("y = GroupNormalization<num_groups=2>(x, four, four)", 21, 17),
    ("p = Reshape(x, pairs) f = DFT(p) y = Reshape(f, last)", 17, 20),
    ("u = Unsqueeze(x, last) f = DFT(u) y = Reshape(f, last)", 20, 17),
    ("y = Scatter<axis=3>(x, at, new)", 9, 18),
    ("y = ScatterElements<axis=-1>(x, at, new)", 18, 10),
    ("y = Pad(x, pads, , last)", 18, 10),
    ("y, where = TopK<k=2>(x)", 9, 13),
    ("y, where = TopK(x, k)", 13, 9),
    ("y = Unsqueeze(x, last)", 13, 9),
    ("y = Dropout<ratio=0.3>(x)", 7, 13),
]


def in_hidden_places(body, opset):
    """Return nets with the body in the main graph, in a branch, and in a function of a function."""
    main = f"g (float[N,4,5,5] x, bool go) => (y) {CONSTANTS}"
    branches = f"then_branch = a () => (y) {{ {body} }}, else_branch = b () => (y) {{ {body} }}"
    names = "x, up, mixed, boxes, images, two, four, at, new, pads, last, k, pairs"
    header = f'<domain: "my", opset_import: ["": {opset}, "my": 1]>'
    functions = f"""{header} Outer ({names}) => (y) {{ y = my.Inner({names}) }}
        {header} Inner ({names}) => (y) {{ {body} }}"""
    texts = [
        f"{main} {{ {body} }}",
        f"{main.replace('(y)', '(z)')} {{ z = If(go) <{branches}> }}",
        f"{main} {{ y = my.Outer({names}) }} {functions}",
    ]
    return [proto(text, opset=opset, ir_version=10, imports=', "my": 1') for text in texts]


@pytest.mark.parametrize(("body", "old", "new"), CHANGED)
def test_an_operator_keeps_its_meaning_wherever_it_is(body, old, new):
    """Without the run on made-up inputs, which must not be what makes it right."""
    feeds = {"x": np.random.default_rng(0).normal(size=(2, 4, 5, 5)).astype("f")}
    feeds["go"] = np.array(False)
    plain, *others = in_hidden_places(body, old)
    (expected,) = run(plain, feeds).values()
    for source in plain, *others:
        result = nw.Net(converted(nw.Net(source).ir, new)).to_proto()
        assert_allclose(*run(result, feeds).values(), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("body", "old", "new", "reason"),
    [
        ("y = RoiAlign(x, boxes, images)", 16, 13, "half a pixel"),
        ("y = Resize(x, , up)", 13, 10, "places or interpolates"),
        (
            "y = MaxPool<kernel_shape=[2,2], pads=[1,1,1,1], strides=[2,2], ceil_mode=1>(x)",
            22,
            21,
            "last window",
        ),
        ("y = Max(x, new)", 13, 7, "does not broadcast"),
        ("y = ReduceSum<noop_with_empty_axes=1>(x)", 13, 12, "noop_with_empty_axes"),
        ("a = Abs(last) y = ReduceMax(x, a)", 18, 17, "only a constant as axes"),
        ("a, y = Dropout(x)", 9, 13, "mask"),
    ],
)
def test_what_another_opset_cannot_mean_is_refused_wherever_it_is(body, old, new, reason):
    for source in in_hidden_places(body, old):
        with pytest.raises(GraphError, match=reason):
            converted(nw.Net(source).ir, new)


def test_pooling_keeps_its_edges():
    x = np.random.default_rng(0).normal(size=(1, 1, 8)).astype("f")
    kinds = ["MaxPool<", "AveragePool<", "AveragePool<count_include_pad=1, "]
    for kind, kernel, stride, pad in itertools.product(kinds, (2, 3), (1, 2, 3), (0, 1)):
        window = f"kernel_shape=[{kernel}], strides=[{stride}], pads=[{pad},{pad}], ceil_mode=1"
        for old, new in (12, 19), (19, 12), (19, 22), (22, 12):
            source = proto(f"g (float[1,1,8] x) => (y) {{ y = {kind}{window}>(x) }}", opset=old)
            try:
                result = nw.Net(converted(nw.Net(source).ir, new)).to_proto()
            except GraphError:
                assert stride > 1
            else:
                assert_allclose(run(result, {"x": x})["y"], run(source, {"x": x})["y"], atol=1e-6)
