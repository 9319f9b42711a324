"""Whole nets as ONNX, against what real Caffe2 computed."""

import warnings

import numpy as np
import onnx
import pytest

import netwright as nw
from netwright.errors import ArgumentError, ConversionError
from tests.caffe2.nets import FIXTURES, MODELS, arrays, assert_close, from_text, netdef, op, run


def tolerance(model, name):
    if model != "int8_convnet":
        return 1e-4
    ops = {op.output[0]: op for op in netdef(FIXTURES / model / "predict_net.pb").op}
    (scale,) = (
        argument.f for argument in ops[ops[name].input[0]].arg if argument.name == "Y_scale"
    )
    return 2.01 * scale


@pytest.mark.parametrize("model", MODELS)
def test_every_output_matches_caffe2(model):
    net, feeds, expected = (
        nw.caffe2.load(FIXTURES / model),
        arrays(model, "inputs"),
        arrays(model, "outputs"),
    )
    assert sorted(net.inputs) == sorted(feeds)
    by_products = ("_dims", "_old_shape", "_scale")
    assert set(net.outputs) == {name for name in expected if not name.endswith(by_products)}
    for name in expected:
        net.expose(name)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        converted = nw.caffe2.to_onnx(net, sample=feeds)
    assert ["not UTF-8" in str(w.message) for w in caught] == [True] * (model == "typed_fills")
    onnx.checker.check_model(converted.to_proto(), full_check=True)
    actual = converted.run(feeds)
    for name, array in expected.items():
        assert_close(actual[name], array, tolerance=tolerance(model, name))


@pytest.mark.parametrize(
    "model", ["squeezenet_fire", "nhwc_convnet", "style_transfer", "shufflenet_depthwise"]
)
def test_an_image_net_needs_no_sample_and_takes_any_batch(model):
    converted = nw.caffe2.to_onnx(nw.caffe2.load(FIXTURES / model))
    actual = converted.run({n: np.concatenate([a, a]) for n, a in arrays(model, "inputs").items()})
    for name, array in actual.items():
        assert_close(array, np.concatenate([arrays(model, "outputs")[name]] * 2))


def test_a_missing_sample_is_asked_for():
    with pytest.raises(ConversionError, match=r"\['data'\].*sample"):
        nw.caffe2.to_onnx(nw.caffe2.load(FIXTURES / "shape_ops"))


@pytest.mark.parametrize(
    ("sample", "cause"),
    [
        ({"dta": np.zeros((1, 1, 28, 28), "f")}, "Did you mean 'data'"),
        ({"data": np.zeros((1, 1, 28, 28))}, "float64"),
        ({"data": np.zeros((1, 28, 28, 3), "f")}, "28 input channels"),
        ({"data": np.zeros((28, 28), "f")}, "no image"),
        (np.zeros(3), "dict"),
    ],
)
def test_a_wrong_sample_is_explained(sample, cause):
    with pytest.raises((ArgumentError, ConversionError), match=cause):
        nw.caffe2.to_onnx(nw.caffe2.load(FIXTURES / "lenet"), sample=sample)


def test_all_that_is_unsupported_is_listed_at_once(tmp_path):
    text = (
        op("Mystery", "x", "a")
        + op("Mystery", "a", "b")
        + op("Relu", "b", "c", 'arg { name: "slope" f: 1 }')
        + op("Dropout", "c", "d", 'arg { name: "is_test" i: 0 }')
        + op("MaxPool", "d", "e", 'arg { name: "kernel" i: 2 } arg { name: "legacy_pad" i: 7 }')
        + op("Scale", "e", "f", 'arg { name: "scale" s: "2" }')
        + op("Softmax", "x", "g", 'arg { name: "axis" i: 5 }')
    )
    with pytest.raises(ConversionError) as caught:
        run(from_text(tmp_path, text), {"x": np.zeros((2, 2), "f")})
    for part in (
        "Mystery: 'Mystery_a' and 1 other",
        "'slope'",
        "is_test=0",
        "legacy_pad=7",
        "not a float",
        "axis 5",
    ):
        assert part in str(caught.value)


def test_a_training_net_is_refused():
    folder = FIXTURES / "complete_and_cut"
    with pytest.raises(ConversionError, match=r"(?s)XavierFill \(random weights.*WeightedSum"):
        nw.caffe2.to_onnx(nw.caffe2.load(folder / "net.pb", folder / "param_init_net.pb"))


@pytest.mark.parametrize(("written", "read"), ["ha", "ah", "hb"])
def test_a_write_through_an_alias_is_refused_if_the_other_blob_is_read_later(
    written, read, tmp_path
):
    start = op("Copy", "x", "h") + op("Alias", "h", "a") + op("Alias", "a", "b")
    write, use = op("Relu", written, written), op("Negative", read, "y")
    feed = {"x": np.float32([-1, 1])}
    unused = "".join(op("Abs", blob, f"abs_{blob}") for blob in "ab")
    with pytest.raises(ConversionError, match="an Alias shares"):
        run(from_text(tmp_path, start + unused + write + use), feed)
    assert run(from_text(tmp_path, start + unused + use + write), feed)["y"].tolist() == [1, -1]


def test_state_that_outlives_a_run_is_refused(tmp_path):
    init = op("ConstantFill", "", "total", 'arg { name: "shape" ints: 2 }')
    net = from_text(tmp_path, op("Add", "x total", "total") + op("Relu", "total", "y"), init)
    with pytest.raises(ConversionError, match="updates a weight"):
        run(net, {"x": np.ones(2, "f")})


@pytest.mark.parametrize(
    ("init", "predict", "outputs"),
    [
        # As in the model zoo: a placeholder of shape [1], and a weight that is listed first.
        (
            "ConstantFill",
            op("Mul", "x w", "y") + 'external_input: ["w", "x"] external_output: "y"',
            ["y"],
        ),
        (None, op("Mul", "x w", "y") + op("Relu", "y", "y"), ["y"]),
        (None, op("Mul", "x w", "x") + op("Relu", "x", "x"), ["x@2"]),
    ],
)
def test_the_true_inputs_and_outputs_are_found(init, predict, outputs, tmp_path):
    shape = 'arg { name: "shape" ints: 1 }'
    fills = op("GivenTensorFill", "", "w", shape + 'arg { name: "values" floats: 3 }')
    net = from_text(tmp_path, predict, fills + (op(init, "", "x", shape) if init else ""))
    assert (net.inputs, net.outputs) == (["x"], outputs)
    assert run(net, {"x": np.float32([1, 2])})[outputs[0]].tolist() == [3, 6]


def test_a_quantised_output_says_its_scale():
    net, feeds = nw.caffe2.load(FIXTURES / "int8_convnet"), arrays("int8_convnet", "inputs")
    net.expose(name := net.producer("logits").inputs[0].name)
    converted = nw.caffe2.to_onnx(net, sample=feeds)
    notes = {
        entry.key: entry.value for entry in converted.to_proto().graph.output[-1].metadata_props
    }
    outputs = converted.run(feeds)
    assert outputs[name].dtype == np.uint8
    real = (outputs[name].astype("f") - int(notes["Y_zero_point"])) * float(notes["Y_scale"])
    assert_close(real, outputs["logits"])


def test_the_approximate_sigmoid_of_dnnlowp_is_refused_until_it_is_replaced(tmp_path):
    scale = 'arg { name: "Y_scale" f: 0.0625 } arg { name: "Y_zero_point" i: 128 }'
    text = op("Int8Quantize", "x", "q", scale) + op("Int8Sigmoid", "q", "s", 'engine: "DNNLOWP"')
    net = from_text(tmp_path, text + op("Int8Dequantize", "s", "y"))
    x = np.float32([[-2, 0, 1.5]])
    with pytest.raises(ConversionError, match="Int8Sigmoid with engine DNNLOWP"):
        run(net, {"x": x})
    net.replace("Int8Sigmoid_s", lambda op, q: op.Int8Sigmoid(q, Y_scale=1 / 256))
    assert_close(run(net, {"x": x})["y"], 1 / (1 + np.exp(-x)), tolerance=1 / 256)


def test_convert_command(cli, tmp_path):
    folder, out = FIXTURES / "recommender", tmp_path / "net.onnx"
    cli("convert", folder, "-o", out, "--samples", folder / "inputs.npz")
    actual = nw.Net.load(out).run(arrays("recommender", "inputs"))
    assert_close(actual["ctr"], arrays("recommender", "outputs")["ctr"])

    feeds = arrays("shape_ops", "inputs")
    shape = "data=" + ",".join(map(str, feeds["data"].shape))
    cli("convert", FIXTURES / "shape_ops", "-o", out, "--shape", shape, "--opset", "20")
    assert nw.Net.load(out).opset == 20
    assert_close(nw.Net.load(out).run(feeds)["fc"], arrays("shape_ops", "outputs")["fc"])
