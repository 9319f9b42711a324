"""Each target gets a file that suits it, and the budget holds beyond the samples."""

import gzip
import os
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest

import netwright as nw
from netwright.errors import ArgumentError, ExportError
from netwright.exporter._targets import TARGETS
from tests.exporter.handmade import Graph, distance, normal, residual

pytestmark = pytest.mark.usefixtures("no_costs")


def encoder(path):
    g = Graph()
    x = g.LayerNormalization(g.Gather(g.random(5000, 256), "ids"), np.ones(256))
    inner = g.MatMul(g.Relu(g.MatMul(x, g.random(256, 512))), g.random(512, 256))
    y = g.LayerNormalization(g.Add(inner, x), np.ones(256))
    return g.save(path, {"ids": ["N", "T"]}, y)


def ids(low, high, count=16):
    rng = np.random.default_rng(high)
    return [{"ids": rng.integers(low, high, (4, 32))} for _ in range(count)]


def outputs(path, batches):
    session = onnxruntime.InferenceSession(path)
    return [np.concatenate([session.run(None, batch)[0].ravel() for batch in batches])]


def as_run(path):
    """Return the operators that ONNX Runtime runs, and the bytes of that optimised model."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(optimised := path.with_suffix(".optimised"))
    onnxruntime.InferenceSession(path, options)
    nodes = onnx.load_model_from_string(optimised.read_bytes()).graph.node
    return Counter(node.op_type for node in nodes), optimised.stat().st_size


def layers(path, count, width):
    g = Graph()
    x = "x"
    for _ in range(count):
        x = g.Relu(g.MatMul(x, g.random(width, width)))
    return g.save(path, {"x": ["N", width]}, x)


@pytest.mark.parametrize("optimize", ["size", "speed"])
def test_the_budget_holds_on_tokens_that_the_samples_lack(tmp_path, optimize):
    original = encoder(tmp_path / "float.onnx")
    path = tmp_path / "small.onnx"
    nw.export(original, path, samples=ids(0, 40), max_error=0.04, optimize=optimize)
    other = ids(40, 5000)
    assert 0.005 < distance(outputs(original, other), outputs(path, other)) < 1.2 * 0.04


def test_held_out_samples_steer_nothing(tmp_path):
    original = layers(tmp_path / "float.onnx", 2, 64)
    samples = normal(32, 64, count=16)
    changed = [*samples[:2], *normal(32, 64, count=1, seed=9), *samples[3:]]
    first, second = (
        nw.export(original, tmp_path / f"{number}.onnx", samples=given, max_error=0.05)
        for number, given in enumerate([samples, changed])
    )
    assert (tmp_path / "0.onnx").read_bytes() == (tmp_path / "1.onnx").read_bytes()
    held_out = [samples[2], samples[10]]
    measured = distance(outputs(original, held_out), outputs(tmp_path / "0.onnx", held_out))
    assert first.held_out_error == pytest.approx(measured, rel=1e-3)
    assert first.held_out_error != second.held_out_error


def test_a_file_for_speed_avoids_the_slow_fusion_and_stays_small_when_optimised(tmp_path):
    original = encoder(tmp_path / "float.onnx")
    path = tmp_path / "fast.onnx"
    report = nw.export(original, path, samples=ids(0, 5000), bits=8, optimize="speed")
    assert "SkipLayerNormalization" in as_run(original)[0]
    operators, size = as_run(path)
    assert "SkipLayerNormalization" not in operators
    assert size < 1.1 * report.size


@pytest.mark.parametrize(("count", "width"), [(12, 512), (4, 768)])
def test_weights_that_are_dequantised_in_turns_are_all_folded(tmp_path, count, width):
    original = layers(tmp_path / "float.onnx", count, width)
    report = nw.export(original, path := tmp_path / "small.onnx", bits=6)
    assert report.operators["If"] > 4
    assert as_run(path)[0].keys() <= {"MatMul", "Relu", "FusedMatMul", "Gemm", "FusedGemm"}
    nw.export(original, plain := tmp_path / "plain.onnx", bits=6, target="portable")
    batches = normal(3, width, count=1)
    assert distance(outputs(plain, batches), outputs(path, batches)) == 0


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_small_file_loads_in_little_more_memory_than_float32(tmp_path):
    probe = (
        "import sys, onnxruntime\n"
        "read = lambda name: int(open('/proc/self/status').read().split(name)[1].split()[0])\n"
        "before = read('VmRSS:')\n"
        "onnxruntime.InferenceSession(sys.argv[1])\n"
        "print(read('VmHWM:') - before)"
    )
    original = layers(tmp_path / "float.onnx", 4, 1024)
    nw.export(original, path := tmp_path / "small.onnx", bits=6)
    new, old = (
        min(int(subprocess.check_output([sys.executable, "-c", probe, file])) for _ in range(3))
        for file in (path, original)
    )
    assert new < 1.5 * old


@pytest.mark.parametrize("options", [{"bits": 4}, {"bits": 16}, {"bits": 4, "optimize": "speed"}])
def test_a_file_for_the_web_has_no_16_bit_types_and_its_download_is_reported(tmp_path, options):
    path = tmp_path / "web.onnx"
    report = nw.export(encoder(tmp_path / "float.onnx"), path, target="web", **options)
    types = {tensor.data_type for tensor in onnx.load(path).graph.initializer}
    assert types.isdisjoint([onnx.TensorProto.FLOAT16, onnx.TensorProto.INT16])
    assert report.gzipped_size == pytest.approx(len(gzip.compress(path.read_bytes(), 6)), rel=0.01)
    assert "gzipped" in str(report)


def test_what_cannot_load_in_the_targets_memory_is_refused(tmp_path, monkeypatch):
    original = layers(tmp_path / "float.onnx", 4, 256)
    monkeypatch.setitem(TARGETS, "web", replace(TARGETS["web"], memory=1_500_000))
    with pytest.raises(ExportError, match='Pass optimize="speed"'):
        nw.export(original, path := tmp_path / "web.onnx", bits=8, target="web")
    assert not path.exists()
    nw.export(original, path, bits=8, target="web", optimize="speed")


def portable_files(folder):
    g = Graph()
    image = g.save(folder / "image.onnx", {"x": ["N", 16, 24, 24]}, residual(g))
    for original, samples in (
        (image, normal(4, 16, 24, 24, count=9)),
        (encoder(folder / "text.onnx"), ids(0, 5000)),
    ):
        path = original.with_suffix(".portable.onnx")
        report = nw.export(
            original, path, samples=samples, bits=8, optimize="speed", target="portable"
        )
        yield original, path, samples, report


def test_portable_files_are_in_the_qdq_form_and_compute_in_integers(tmp_path):
    for original, path, samples, report in portable_files(tmp_path):
        onnx.checker.check_model(path, full_check=True)
        assert not {"QLinearConv", "MatMulInteger"} & report.operators.keys()
        assert {node.domain for node in onnx.load(path).graph.node} == {""}
        assert {"QLinearConv", "MatMulIntegerToFloat"} & as_run(path)[0].keys()
        assert distance(outputs(original, samples), outputs(path, samples)) < 0.05


@pytest.mark.soak
def test_portable_files_agree_in_openvino(tmp_path):
    os.environ["CI"] = "true"  # which turns its telemetry off
    openvino = pytest.importorskip("openvino")
    for original, path, samples, report in portable_files(tmp_path):
        model = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        actual = np.concatenate([model(batch)[0].ravel() for batch in samples])
        assert distance(outputs(original, samples), [actual]) < 1.2 * report.error


def test_an_unknown_target_is_refused(tmp_path):
    with pytest.raises(ArgumentError, match="'cpu', 'web', 'portable'"):
        nw.export(layers(tmp_path / "float.onnx", 1, 16), tmp_path / "a.onnx", target="gpu")


@pytest.mark.parametrize("bits", [4, 16])
def test_no_float16_is_left_once_a_file_is_loaded(tmp_path, bits):
    nw.export(encoder(tmp_path / "float.onnx"), path := tmp_path / "small.onnx", bits=bits)
    as_run(path)
    loaded = onnx.load_model_from_string(path.with_suffix(".optimised").read_bytes())
    assert onnx.TensorProto.FLOAT16 not in {weight.data_type for weight in loaded.graph.initializer}
