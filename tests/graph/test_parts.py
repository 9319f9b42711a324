import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

import netwright as nw
from netwright.errors import GraphError
from tests import operator_cases
from tests.graph.models import FORK, NESTED, X, net, outputs, proto

WITH_FUNCTIONS = """g (float[N,4] x) => (float[N,4] y)
    { a = my.Twice(x) b = my.Flip(a) y = Relu(b) }
<domain: "my", opset_import: ["": 18]> Twice (v) => (w) { w = Add(v, v) }
<domain: "my", opset_import: ["": 18]> Flip (v) => (w) { w = Neg(v) }"""

QUANTISED = """g (float[N,4] x) => (float[N,4] y, float[4] noise)
    <int8[4] q = {1, 2, 3, 4}, float scale = {0.5}> {
    w = DequantizeLinear(q, scale)
    noise = RandomUniformLike(w)
    y = Mul(x, w)
}"""


def test_a_cut_keeps_captured_values_and_types_its_ends():
    nested = net(NESTED)
    before = nested.to_proto()
    part = nested.cut(["x", "h", "flag"], ["b"])
    assert [node.name for node in part.ir.graph] == ["choose"]
    assert_array_equal(outputs(part, x=X, h=X, flag=False)["b"], 4 * X)
    assert nested.to_proto() == before
    with pytest.raises(GraphError, match=r"also depend on \['x'\]"):
        nested.cut(["h", "flag"], ["b"])
    front = nested.cut(outputs="h")
    assert (front.inputs, front.weights) == (["x"], [])


def test_a_cut_inside_a_loop_inside_a_branch():
    nested = net(NESTED)
    assert nested.cut(["go", "sum", "h"]).outputs == ["again", "more"]
    step = nested.cut(outputs=["more"])
    assert step.inputs == ["x", "sum"]
    assert_array_equal(outputs(step, x=X, sum=3 * X)["more"], 2 * X)
    branch = nested.cut(["h"], [nested.consumers("two")[0].outputs[0]])
    assert_array_equal(list(outputs(branch, h=X).values()), [2 * X])
    for inputs, ends, message in [
        (["h"], ["more"], r"also depend on \['sum'\]"),
        (["sum"], ["y"], "come after node 'choose'"),
        (None, ["more", *branch.outputs], "different subgraphs"),
    ]:
        with pytest.raises(GraphError, match=message):
            nested.cut(inputs, ends)


def test_a_cut_keeps_metadata_and_the_functions_it_calls():
    model = proto(WITH_FUNCTIONS, imports=', "my": 1')
    onnx.helper.set_model_props(model, {"labels": "cat,dog"})
    part = nw.Net(model).cut(["a"], ["b"])
    assert_array_equal(outputs(part, a=X)["b"], -X)
    assert [function.name for function in part.to_proto().functions] == ["Flip"]
    assert part.to_proto().metadata_props == model.metadata_props


def test_a_cut_at_a_weight_or_at_one_of_several_outputs():
    assert_array_equal(outputs(net(FORK).cut(["x", "w"], ["h"]), x=X, w=X[0])["h"], X * X[0])
    split = net(
        "g (float[N,4] x) => (float[N,2] y) "
        "{ a, b = Split<axis=1, num_outputs=2>(x) y = Sub(a, b) }"
    )
    assert_array_equal(outputs(split.cut(["x", "a"]), x=X, a=X[:, 2:])["y"], np.zeros((2, 2)))


def test_a_rank_that_inference_cannot_tell_is_found_by_running():
    squeezed = net("g (float[N,1,4] x) => (float[N,4] y) { a = Squeeze(x) y = Relu(a) }")
    assert_array_equal(outputs(squeezed.cut(["a"]), a=X)["y"], X.clip(0))


def test_split_and_complete_through_files(tmp_path):
    init, predict = net(QUANTISED).split_init()
    assert [node.op_type for node in init.ir.graph] == ["DequantizeLinear"]
    assert (init.inputs, init.outputs, predict.inputs) == ([], ["w"], ["x", "w"])
    expected = X * [0.5, 1, 1.5, 2]
    assert_array_equal(outputs(predict, x=X, **outputs(init))["y"], expected)
    init.save(tmp_path / "init.onnx")
    predict.save(tmp_path / "predict.onnx")
    whole = nw.Net.complete(*(nw.Net.load(tmp_path / f"{n}.onnx") for n in ("init", "predict")))
    assert whole.inputs == ["x"]
    assert_array_equal(outputs(whole, x=X)["y"], expected)


def test_complete_renames_inner_tensors_that_clash():
    init = net("g () => (float[4] w) <float[4] x = {1, 2, 3, 4}> { t = Neg(x) w = Add(t, t) }")
    predict = net("g (float[N,4] x, float[4] w) => (float[N,4] y) { t = Abs(x) y = Mul(t, w) }")
    assert_array_equal(outputs(nw.Net.complete(init, predict), x=X)["y"], abs(X) * [-2, -4, -6, -8])


def test_complete_names_each_mismatch():
    init, predict = net(QUANTISED).split_init()
    with pytest.raises(GraphError, match="swapped"):
        nw.Net.complete(predict, init)
    with pytest.raises(GraphError, match=r"float32 \[2\], not float32 \[4\].*is 17, not 18"):
        nw.Net.complete(net("g () => (float[2] w) <float[2] w = {1, 2}> {}", opset=17), predict)
    init.rename("w", "v")
    with pytest.raises(GraphError, match="nothing reads its output 'v'; it does not provide 'w'"):
        nw.Net.complete(init, predict)


@pytest.mark.soak
def test_surgery_on_a_sample_of_onnx_operator_tests():
    sample = [c for n, c in enumerate(operator_cases.cases()) if n % 12 == 0 or "loop" in c.name]
    assert sum(operator_cases.check(case, operator_cases.check_surgery) for case in sample) > 200
