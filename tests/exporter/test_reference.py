"""A file is measured against the user's own model, on all its outputs, and is never broken."""

import numpy as np
import onnx
import pytest

import netwright as nw
from netwright.errors import ExportError
from tests.graph.models import proto
from tests.operator_cases import run

RNG = np.random.default_rng(0)


def model(text, **weights):
    result = proto(f"g {text}")
    for name, array in weights.items():
        result.graph.initializer.append(onnx.numpy_helper.from_array(array.astype("f"), name))
    return result


def apart(expected, actual):
    return np.linalg.norm(expected - actual) / np.linalg.norm(expected)


def test_a_weight_whose_codes_would_give_nan_stays_exact(tmp_path):
    source = model(
        """(float[N,64] x) => (float[N,64] y) {
        power = MatMul(x, filters) level = Log(power) y = MatMul(level, dense) }""",
        filters=np.exp(4 * RNG.normal(size=(64, 64))),
        dense=RNG.normal(size=(64, 64)),
    )
    batch = {"x": np.eye(64, dtype="f")}
    report = nw.export(source, tmp_path / "small.onnx", samples=[batch], bits=8)
    assert {t.name: t.bits for t in report.tensors} == {"filters": 32, "dense": 8}
    assert "NaN or infinity in 'y'" in report.kept_exact["filters"]
    assert apart(run(source, batch)["y"], run(onnx.load(report.path), batch)["y"]) < 0.02


def test_a_budget_on_accuracy_bounds_the_other_outputs(tmp_path):
    centres = 2 * RNG.normal(size=(4, 64))
    labels = [RNG.integers(4, size=128) for _ in range(16)]
    samples = [{"x": np.float32(centres[own] + RNG.normal(size=(128, 64)))} for own in labels]
    source = model(
        """(float[N,64] x) => (float[N,4] scores, float[N,128] boxes) {
        scores = MatMul(x, classes) boxes = MatMul(x, head) }""",
        classes=centres.T,
        head=RNG.normal(size=(64, 128)),
    )
    options = {"samples": samples, "labels": labels, "metric": "accuracy", "max_error": 0.02}
    report = nw.export(source, tmp_path / "small.onnx", **options)
    outputs = [run(m, samples[0])["boxes"] for m in (source, onnx.load(report.path))]
    assert apart(*outputs) <= 0.021
    assert report.size < report.original_size / 3


def test_a_faulty_change_of_opset_is_not_its_own_reference(tmp_path, monkeypatch):
    faulty = nw.Net(proto("g (float[N,4] x) => (float[N,4] y) { y = Abs(x) }", opset=13)).ir
    monkeypatch.setattr("netwright.exporter._capture._source.converted", lambda *_: faulty)
    source, samples = (
        model("(float[N,4] x) => (float[N,4] y) { y = Neg(x) }"),
        [np.eye(4, dtype="f")],
    )
    for options in {}, {"bits": 8}, {"max_error": 0.1}:
        with pytest.raises(ExportError, match="othing was written"):
            nw.export(source, tmp_path / "old.onnx", opset=13, samples=samples, **options)


@pytest.mark.parametrize(
    ("dims", "layer", "shape"),
    [("N,F", "MatMul(a, w)", (50, 64)), ("N,?,H,W", "Conv(a, w)", (32, 10, 3, 3))],
)
def test_made_up_inputs_take_the_size_that_a_weight_needs(dims, layer, shape, tmp_path):
    result = ",".join("?" * len(shape))
    text = f"(float[{dims}] x) => (float[{result}] y) {{ a = Neg(x) y = {layer} }}"
    report = nw.export(model(text, w=RNG.normal(size=shape)), tmp_path / "small.onnx", bits=8)
    assert 0.002 < report.estimated_error < 0.02
