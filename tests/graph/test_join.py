"""`Net.join` gives what running one part after the other does."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import netwright as nw
from netwright.errors import ArgumentError, GraphError
from tests.graph.models import FORK, NESTED, X, net, outputs, proto

FUNCTION = """g (float[N,4] x) => (float[N,4] y) { y = my.Outer(x) }
<domain: "my", opset_import: ["": OPSET, "my": 1]> Outer (v) => (w) { w = my.Inner(v) }
<domain: "my", opset_import: ["": OPSET]> Inner (v) => (w) { w = BODY }"""


def joined(first, second, **connect):
    before = first.to_proto(), second.to_proto()
    result = nw.Net.join(first, second, connect=connect)
    assert (first.to_proto(), second.to_proto()) == before
    return result


def test_a_net_after_itself():
    fork = net(FORK)
    twice = joined(fork, fork, x="y")
    assert (twice.inputs, twice.outputs) == (["x"], ["y", "h", "h_1"])
    once = outputs(fork, x=X)
    expected = [*outputs(fork, x=once["y"]).values(), once["h"]]
    assert_array_equal(list(outputs(twice, x=X).values()), expected)
    assert len({node.name for node in twice.to_proto().graph.node}) == 8


def test_the_first_nets_weight_keeps_its_name_unless_the_seconds_is_an_output():
    text = "g (float[N,4] x) => (float[N,4] y%s) <float[1] w = {5}> { y = Mul(x, w) }"
    assert joined(net(FORK), net(text % ""), x="h").weight("w").tolist() == [1, 2, 3, 4]
    result = outputs(joined(net(FORK), net(text % ", float[1] w"), x="h"), x=X)
    assert result["w"] == 5
    assert_array_equal(result["y"], 5 * X * [1, 2, 3, 4])


def test_inner_tensors_inputs_and_names_in_bodies():
    nested = net(NESTED)
    whole = joined(nested, nested, x="h")
    assert (whole.inputs, whole.outputs) == (["x", "flag", "flag_1"], ["y", "y_1"])
    result = outputs(whole, x=X, flag=True, flag_1=False)
    assert_array_equal(result["y"], outputs(nested, x=-X, flag=False)["y"])
    assert_array_equal(result["y_1"], outputs(nested, x=X, flag=True)["y"])
    assert joined(nested, nested, x="y", flag="flag").inputs == ["x", "flag"]
    handing_on = net("g (float[N,4] v) => (float[N,4] v) {}")
    assert_array_equal(outputs(joined(net(FORK), handing_on, v="x"), x=X)["v"], X)


@pytest.mark.parametrize("older", [0, 1])
def test_the_older_opset_is_raised(older):
    old = net(
        "g (float[N,4] x, float[4] w) => (float[N,4] y) <float[4] w = {1, 2, 3, 4}> { "
        "a = Mul(x, w) b = Unsqueeze<axes=[2]>(a) c = Softmax(b) y = Squeeze<axes=[2]>(c) }",
        opset=8,
        ir_version=3,
    )
    parts = [old, net(FORK)][:: -1 if older else 1]
    whole = joined(*parts, x="y")
    assert (whole.opset, whole.inputs) == (18, ["x"])
    expected = outputs(parts[1], x=outputs(parts[0], x=X)["y"])["y"]
    assert_allclose(outputs(whole, x=X)["y"], expected, atol=1e-6)


def test_functions_and_metadata_of_both_survive():
    def part(body, opset=18):
        text = FUNCTION.replace("BODY", body).replace("OPSET", str(opset))
        return net(text, opset=opset, imports=', "my": 1')

    first, second = part("Neg(v)", 14), part("Add(v, v)")
    first.metadata.update(author="a", mean="0.5", licence="MIT")
    second.metadata.update(author="b", labels="cat", licence="MIT")
    whole = joined(first, second, x="y")
    assert_array_equal(outputs(whole, x=X)["y"], -2 * X)
    assert whole.metadata == dict(second.metadata) | {"first.author": "a", "mean": "0.5"}
    assert len(joined(second, second, x="y").to_proto().functions) == 2


def test_axes_of_one_name_stay_apart_and_connected_ones_agree():
    second = net(
        "g (float[B,4] x, float[N] z) => (float[B,4] y, float[N] u) { y = Neg(x) u = Abs(z) }"
    )
    ends = joined(net(FORK), second, x="y").ir.graph
    assert [str(v.shape) for v in (*ends.inputs, *ends.outputs[:2])] == ["[N,4]", "[N_1]"] * 2


def test_a_free_batch_stays_free_or_the_join_is_refused():
    flat = net("g (float[1,4] x) => (float[1,2,2] y) <int64[3] s = {1,2,-1}> { y = Reshape(x, s) }")
    h = outputs(net(FORK), x=X)["h"]
    assert_array_equal(outputs(joined(net(FORK), flat, x="h"), x=X)["y"], h.reshape(2, 2, 2))
    mixing = net("g (float[1,4] x) => (float[1,4] y) { [soft] y = Softmax<axis=0>(x) }")
    with pytest.raises(GraphError, match=r"free batch 'N'.*'soft' would merge"):
        joined(net(FORK), mixing, x="h")
    for given, result in ("?", "?"), ("batch", "Negy_dim_0"):  # as the older exporter names them
        first = net(f"g (float[{given},4] x) => (float[{result},4] y) {{ y = Neg(x) }}")
        with pytest.raises(GraphError, match="'soft' would merge"):
            joined(first, mixing, x="y")


@pytest.mark.parametrize(
    ("reads", "connect", "message"),
    [
        ("int64[N,4]", {"v": "y"}, r"'y' as float32 \[N, 4\], but the second reads 'v' as int64"),
        ("float[N,5]", {"v": "r"}, r"'r' as float32 \[N, 4\].*\[N, 5\]"),
        ("float[N,4,1]", {"v": "y"}, r"\[N, 4, 1\]"),
        ("float[N,C]", {"v": "y"}, "does not fit further on.*dense"),
        ("float[N,4]", {"y": "v"}, "swap this pair"),
        ("float[N,4]", {"v": "yy"}, "first net has no tensor named 'yy'"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(reads, connect, message):
    body = "[dense] z = MatMul(v, k)" if "C" in reads else "z = Cast<to=1>(v)"
    second = net(f"g ({reads} v) => (float[] z) <float[2,1] k = {{1, 2}}> {{ {body} }}")
    with pytest.raises(GraphError, match=message):
        joined(net(FORK), second, **connect)
    with pytest.raises(ArgumentError, match="two Nets"):
        nw.Net.join(proto(FORK), second, connect=connect)


def test_weights_on_disk_in_two_folders(tmp_path):
    parts = []
    for factor in 2, 3:
        model = proto("g (float[N,400] x) => (float[N,400] y) { y = Mul(x, w) }")
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.full(400, factor, "f"), "w"))
        (folder := tmp_path / str(factor)).mkdir()
        onnx.save(model, folder / "m.onnx", save_as_external_data=True, location="weights")
        parts.append(nw.Net.load(folder / "m.onnx"))
    joined(*parts, x="y").save(tmp_path / "whole.onnx")
    assert nw.Net.load(tmp_path / "whole.onnx").run({"x": np.ones((1, 400), "f")})["y"].min() == 6
