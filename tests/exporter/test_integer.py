"""`optimize="speed"`: the integer schemes, against ONNX Runtime and ONNX's reference evaluator."""

import shutil
import subprocess
import sys
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator
from onnxruntime.quantization import QuantType, quantize_dynamic

import netwright as nw
from tests.exporter.handmade import Graph, distance, normal, residual

pytestmark = pytest.mark.usefixtures("no_costs")

LEVELS = onnxruntime.GraphOptimizationLevel


def session(path, level=LEVELS.ORT_ENABLE_ALL, save_as=""):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = level, 3
    options.optimized_model_filepath = str(save_as)
    return onnxruntime.InferenceSession(path, options)


def error(original, path, batches):
    """Return the error, with or without ONNX Runtime's optimisations, whichever is worse."""

    def outputs(model):
        return [np.stack(o) for o in zip(*(model.run(None, b) for b in batches), strict=True)]

    expected = outputs(session(original))
    levels = LEVELS.ORT_ENABLE_ALL, LEVELS.ORT_DISABLE_ALL
    return max(distance(expected, outputs(session(path, level))) for level in levels)


def operators(path):
    return Counter(node.op_type for node in onnx.load(path).graph.node)


def kernels(path):
    """Count what ONNX Runtime runs after its fusions, but before it changes layouts."""
    session(path, LEVELS.ORT_ENABLE_EXTENDED, fused := path.with_suffix(".fused.onnx"))
    return operators(fused)


def fast(original, **options):
    """Export for speed, and check what holds for every such file."""
    path = original.with_name("fast.onnx")
    report = nw.export(original, path, optimize="speed", **options)
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    assert path.stat().st_size <= original.stat().st_size
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    for node in model.graph.node:
        if position := {"MatMulInteger": 1, "QLinearConv": 3}.get(node.op_type):
            # Two products with uint8 are added in 16 bits where a processor lacks VNNI.
            codes = stored[node.input[position]].astype(int)
            neighbours = codes[:-1:2] + codes[1::2]
            pairs = neighbours if node.op_type == "MatMulInteger" else 2 * codes
            assert 255 * np.abs(pairs).max() < 2**15
    return path, report


def encoder(folder, width=128):
    """A transformer's feed-forward block, with the outlying channels that trained ones have."""
    g = Graph(20)
    gain = np.where(np.arange(width) % 32, 1.0, 30.0)
    x = g.LayerNormalization("x", gain)
    up = g.weight(g.random(width, 4 * width) / gain[:, None], "up")
    hidden = g.Gelu(g.Add(g.MatMul(x, up), g.random(4 * width)))
    y = g.Add(g.random(width), g.MatMul(hidden, g.weight(g.random(4 * width, width), "down")))
    return g.save(folder / "float.onnx", {"x": ["N", "T", width]}, y)


@pytest.mark.parametrize(("opset", "has_samples"), [(9, True), (13, False), (21, True)])
def test_every_spelling_of_a_product_computes_in_integers(tmp_path, opset, has_samples):
    g = Graph(opset)
    shared, table = g.weight(g.random(67, 67)), g.weight(g.random(90, 67))
    x = g.Add("x", g.Gather(table, "ids"))
    outputs = [
        g.Gemm(x, g.random(40, 67), g.random(40), transB=1, alpha=0.5, beta=-2.0),
        g.Gemm(g.Relu(x), g.random(67, 67), x, beta=0.25),
        g.Gemm(x, g.random(67, 33), g.random(1, 33)),
        g.MatMul(g.MatMul(x, shared), shared),
        g.MatMul(x, g.Transpose(table)),
        g.MatMul(g.ReduceMax(x, [0], keepdims=0) if opset > 17 else x, g.random(67, 50)),
        product := g.MatMul(x, g.random(67, 45)),
        g.Add(product, g.random(45)),
    ]
    original = g.save(tmp_path / "float.onnx", {"x": ["N", 67], "ids": ["N"]}, *outputs)
    batches = [b | {"ids": np.arange(n, n + 24)} for n, b in enumerate(normal(24, 67, count=12))]
    path, _ = fast(original, bits=8, samples=batches[:8] if has_samples else None)

    assert not operators(path).keys() & {"MatMul", "Gemm"}
    assert kernels(path)["MatMulIntegerToFloat"] == 8
    assert kernels(path)["DequantizeLinear"] <= 3
    assert error(original, path, batches[8:]) < 0.03


def test_a_token_depends_neither_on_its_batch_nor_on_the_samples_size(tmp_path):
    g = Graph(19)
    y = g.MatMul(g.Relu(g.MatMul("x", g.random(384, 384))), g.random(384, 256))
    original = g.save(tmp_path / "float.onnx", {"x": ["N", 384]}, y)
    x = normal(5, 384, seed=2)[0]["x"] * np.float32([[1e-6], [1], [1e6], [40], [0]])
    (expected,) = session(original).run(None, {"x": x})
    for options in {"bits": 8}, {"max_error": 0.2}:
        path, _ = fast(original, samples=normal(64, 384), **options)
        assert operators(path)["MatMulInteger"] == 2
        (actual,) = (model := session(path)).run(None, {"x": x})
        for row in range(4):
            assert distance([expected[row]], [actual[row]]) < 0.04
            assert (model.run(None, {"x": x[[row]]})[0] == actual[row]).all()
        assert not actual[4].any()
        assert model.run(None, {"x": x[:0]})[0].shape == (0, 256)
        (exact,) = ReferenceEvaluator(str(path)).run(None, {"x": x})
        np.testing.assert_allclose(actual, exact, rtol=0, atol=2e-3 * abs(actual).max())


def test_smoothing_beats_quantize_dynamic_where_channels_are_outliers(tmp_path):
    original, unseen = encoder(tmp_path), normal(2, 40, 128, seed=2)
    peer = tmp_path / "peer.onnx"
    quantize_dynamic(original, peer, per_channel=True, weight_type=QuantType.QUInt8)
    path, _ = fast(original, bits=8, samples=normal(2, 40, 128))
    assert error(original, path, unseen) < error(original, peer, unseen) / 3


@pytest.mark.soak
@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="needs QEMU")
def test_no_sum_saturates_on_a_processor_without_vnni(tmp_path):
    g = Graph(19)
    original = g.save(tmp_path / "float.onnx", {"x": ["N", 383]}, g.MatMul("x", g.random(383, 64)))
    path, _ = fast(original, bits=8)
    script = (
        "import sys, numpy, onnxruntime\n"
        "x = numpy.ones((3, 383), 'float32')\n"  # every activation gets the largest code
        "print(onnxruntime.InferenceSession(sys.argv[1]).run(None, {'x': x})[0].tolist())"
    )
    command = [sys.executable, "-c", script, path]
    emulated = subprocess.check_output(["qemu-x86_64", "-cpu", "Haswell", *command])
    assert emulated == subprocess.check_output(command)


def test_only_a_normalisation_s_own_result_gets_a_calibrated_scale(tmp_path):
    g = Graph(20)
    x = g.LayerNormalization("x", np.ones(256))
    rare = g.Relu(g.MatMul(x, g.weight(g.random(256, 256), "up")))
    y = g.MatMul(g.Mul(rare, rare), g.weight(g.random(256, 512), "down"))
    original = g.save(tmp_path / "float.onnx", {"x": ["N", 256]}, y)
    path, report = fast(original, max_error=0.2, samples=normal(64, 256, count=16))
    kinds = {tensor.name: tensor.computes_in for tensor in report.tensors}
    assert kinds == {"up": "int8, calibrated", "down": "int8, per token"}
    aligned = numpy_helper.to_array(
        next(t for t in onnx.load(original).graph.initializer if t.name == "up")
    ).T
    assert error(original, path, [{"x": np.ascontiguousarray(aligned)}]) < 0.05


def test_the_search_trades_time_for_error_and_gives_the_same_bytes(tmp_path):
    original, samples = encoder(tmp_path, 256), normal(4, 64, 256)
    found = []
    for budget in 0.1, 0.015, 0.003:
        path, _ = fast(original, max_error=budget, samples=samples)
        assert error(original, path, normal(4, 64, 256, seed=2)) <= 1.05 * budget
        found.append(operators(path))
        if budget == 0.1:
            data = path.read_bytes()
            assert fast(original, max_error=budget, samples=samples)[0].read_bytes() == data
    assert [own["MatMulInteger"] for own in found] == [2, 1, 0]


def test_a_layer_too_small_to_gain_stays_float(tmp_path):
    g = Graph()
    y = g.Gemm(g.Flatten(g.Relu(g.conv("x", 8, 3, 3, 3))), g.random(8 * 36, 10))
    original = g.save(tmp_path / "float.onnx", {"x": ["N", 3, 6, 6]}, y)
    path, _ = fast(original, max_error=0.5, samples=normal(2, 3, 6, 6))
    assert not operators(path).keys() & {"MatMulInteger", "QLinearConv", "QuantizeLinear"}


def test_a_file_never_grows_and_convolutions_ask_for_samples(tmp_path):
    g = Graph()
    y = g.conv("x", 2, 128, 1, 1)
    original = g.save(tmp_path / "float.onnx", {"x": ["N", 128, 6, 6]}, y)
    sizes = np.geomspace(1, 1000, 128, dtype=np.float32)[:, None, None]  # each needs a factor
    samples = [{"x": batch["x"] * sizes} for batch in normal(2, 128, 6, 6)]
    assert "lossless" in fast(original, bits=8, samples=samples)[1].notes[-1]
    assert "convolutions need samples" in " ".join(fast(original, bits=8)[1].notes)


def mobile(g):
    x = g.conv("x", 32, 16, 1, 1)
    wide = g.Clip(g.Mul(g.conv(x, 96, 32, 1, 1), g.rng.uniform(0.1, 6, (96, 1, 1))), 0.0, 6.0)
    wide = g.Pad(g.Identity(wide), [0, 0, 1, 1, 0, 0, 1, 1])
    wide = g.Clip(g.conv(wide, 96, 1, 3, 3, group=96, pads=[0] * 4), 0.0, 6.0)
    x = g.Add(x, g.Add(g.conv(wide, 32, 96, 1, 1), g.random(1, 32, 1, 1)))
    return g.conv(g.ReduceMean(x, [-1, -2]), 40, 32, 1, 1)


def branching(g):
    left = g.Relu(g.conv("x", 30, 8, 3, 3, group=2, dilations=[2, 2], pads=[2] * 4))
    right = g.Clip(g.conv("x", 34, 16, 4, 2, auto_pad="SAME_UPPER"), 0.0, 1.5)
    x = g.AveragePool(g.Concat(left, right, left, axis=1), kernel_shape=[3, 3], pads=[1] * 4)
    return g.conv(x, 21, 94, 3, 3, strides=[2, 1])


def audio(g):
    x = g.conv("x", 48, 16, 7)
    return g.Add(x, g.conv(g.LeakyRelu(x, alpha=0.1), 48, 48, 3, dilations=[3], pads=[3, 3]))


def volume(g):
    return g.conv(g.Relu(g.conv("x", 16, 16, 3, 3, 3)), 16, 16, 3, 1, 3)


@pytest.mark.parametrize(
    ("build", "opset", "sides"),
    [
        (residual, 9, (12, 12)),
        (residual, 21, (12, 12)),
        (mobile, 18, (12, 12)),
        (branching, 13, (12, 12)),
        (audio, 15, (100,)),
        (volume, 18, (6, 6, 6)),
    ],
)
def test_a_chain_of_convolutions_pays_for_one_conversion(tmp_path, build, opset, sides):
    g = Graph(opset)
    y = build(g)
    original = g.save(tmp_path / "float.onnx", {"x": ["N", 16, *"DHW"[-len(sides) :]]}, y)
    path, _ = fast(original, bits=8, samples=normal(8, 16, *sides))

    run = kernels(path)
    assert run["QLinearConv"] == operators(original)["Conv"]
    assert run["QuantizeLinear"] == run["DequantizeLinear"] == 1
    assert not run.keys() & {"Conv", "Relu", "Clip", "Add", "BatchNormalization"}
    assert error(original, path, normal(3, 16, *(side + 1 for side in sides), seed=2)) < 0.04


def test_floats_inside_a_chain_stay_floats(tmp_path):
    """ONNX Runtime quantises a float convolution by itself, if it finds it between DQ and Q."""
    g = Graph()
    seen = g.Relu(g.conv("x", 32, 16, 3, 3))
    gated = g.conv(g.conv(seen, 32, 32, 3, 3, name="exact"), 32, 32, 3, 3)
    y = g.conv(g.Add(g.Mul(gated, g.Sigmoid(gated)), seen), 32, 32, 1, 1)
    original = g.save(tmp_path / "float.onnx", {"x": ["N", 16, 10, 10]}, y, seen)
    path, _ = fast(original, bits=8, samples=normal(8, 16, 10, 10), exclude="exact")

    assert (kernels(path)["QLinearConv"], kernels(path)["Conv"]) == (3, 1)
    assert error(original, path, normal(3, 16, 10, 10, seed=2)) < 0.04


def test_the_search_keeps_a_slow_layer_in_integers_so_as_not_to_break_a_chain(tmp_path):
    g = Graph()
    x = g.Relu(g.conv(g.Relu(g.conv("x", 64, 64, 3, 3)), 64, 1, 3, 3, group=64))
    y = g.conv(x, 64, 64, 3, 3)
    original = g.save(tmp_path / "float.onnx", {"x": ["N", 64, 28, 28]}, y)
    path, _ = fast(original, max_error=0.06, samples=normal(1, 64, 28, 28))
    assert operators(path)["QLinearConv"] == 3
    assert error(original, path, normal(1, 64, 28, 28, seed=2)) <= 1.05 * 0.06


def test_a_chain_that_does_not_pay_for_its_conversions_stays_float(tmp_path):
    g = Graph()
    x = g.Tanh(g.conv(g.Relu(g.conv("x", 64, 64, 3, 3)), 64, 64, 3, 3))
    gate = g.conv(g.Relu(g.conv(g.GlobalAveragePool(x), 32, 64, 1, 1)), 64, 32, 1, 1)
    original = g.save(tmp_path / "float.onnx", {"x": ["N", 64, 28, 28]}, g.Mul(x, g.Sigmoid(gate)))
    path, _ = fast(original, max_error=0.1, samples=normal(1, 64, 28, 28))
    assert (operators(path)["QLinearConv"], operators(path)["Conv"]) == (2, 2)


def test_channels_that_are_quiet_on_the_samples_survive(tmp_path):
    g = Graph()
    y = g.conv(g.Relu(g.conv("x", 32, 16, 3, 3)), 32, 32, 3, 3)
    original = g.save(tmp_path / "float.onnx", {"x": ["N", 16, 10, 10]}, y)
    samples = normal(8, 16, 10, 10)
    for batch in samples:
        batch["x"][:, 0] = 0
    path, _ = fast(original, bits=8, samples=samples)
    unseen = normal(3, 16, 10, 10, seed=2)
    for batch in unseen:
        batch["x"][:, 0] /= 4
    assert error(original, path, unseen) < 0.04


@pytest.mark.parametrize("optimize", ["size", "speed"])
def test_a_model_of_lookups_runs_the_float_models_kernels(tmp_path, optimize):
    g = Graph()
    y = g.ReduceSum(g.Mul(g.Gather(g.random(2000, 32), "ids"), "x"), [-1], keepdims=0)
    original = g.save(tmp_path / "float.onnx", {"x": ["N", 1, 32], "ids": ["N", "M"]}, y)
    ids = np.random.default_rng(0).integers(2000, size=(8, 64, 30))
    samples = [batch | {"ids": own} for batch, own in zip(normal(64, 1, 32), ids, strict=True)]
    path = tmp_path / "small.onnx"
    nw.export(original, path, samples=samples, max_error=0.03, optimize=optimize)
    assert path.stat().st_size < original.stat().st_size / 3
    assert kernels(path) == kernels(original)
