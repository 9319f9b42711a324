"""Blocked weights for decoding, and the KL budget, on a tiny model with a tied table."""

import shutil
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import netwright as nw
from netwright.exporter._capture._source import Source, size_of
from netwright.exporter._export import export_source
from netwright.exporter._search._metrics import NextTokenKL, kl
from netwright.exporter._search._propose import Goal
from netwright.exporter._targets import TARGETS
from tests.exporter.models import normal, with_weights
from tests.web.test_web import run_in_wasm

pytestmark = pytest.mark.usefixtures("no_costs")

TEXT = """g (int64[N,T] input_ids, int64[N,T] attention_mask) => (float[N,T,600] logits)
    <int64[2] flat = {-1, 512}, int64[1] last = {256}> {
    rows = Gather(table, input_ids)  a = MatMul(rows, up)  b = Tanh(a)  c = Reshape(b, flat)
    d = Gemm<transB = 1, alpha = 0.5, beta = 2.0>(c, down, bias)
    lead = Shape(input_ids)  shape = Concat<axis = 0>(lead, last)  e = Reshape(d, shape)
    head = Transpose(table)  logits = MatMul(e, head) }"""
SHAPES = {"table": (600, 256), "up": (256, 512), "down": (256, 512), "bias": (256,)}
MODEL = with_weights(TEXT, {n: normal(*s, seed=len(n)) for n, s in SHAPES.items()}, opset=18)


def texts(count, length=48, seed=0):
    ids = np.random.default_rng(seed).integers(600, size=(count, 2, length))
    mask = (np.arange(length) >= np.array([[0], [length // 2]])).astype(np.int64)
    return [{"input_ids": own, "attention_mask": mask} for own in ids]


def export(path, **options):
    step = {name: array[:1, :1] for name, array in texts(1)[0].items()}
    model = nw.Net(MODEL).ir
    source = Source(model, texts(16), size_of(model), timed=step)
    goal = Goal(TARGETS["cpu"], optimize="speed", metric=NextTokenKL(), **options)
    return export_source(source, path, goal, None, 0)


def divergence(path, samples, level=onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = level
    sessions = [onnxruntime.InferenceSession(f, options) for f in (MODEL.SerializeToString(), path)]
    nats = []
    for batch in samples:
        p, q = (torch.tensor(s.run(None, batch)[0]).double().log_softmax(-1) for s in sessions)
        nats += (p.exp() * (p - q)).sum(-1)[batch["attention_mask"] == 1].tolist()
    return np.mean(nats)


@pytest.mark.parametrize("bits", [2, 4, 5, 7, 8])
def test_each_width_is_fused_and_stores_the_table_once(bits, tmp_path):
    report = export(path := tmp_path / "a.onnx", bits=bits)
    onnx.checker.check_model(path, full_check=True)
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    assert report.size < (600 + 2 * 512) * 256 * (bits + 0.8) / 8 + 8000
    assert report.error == pytest.approx(divergence(path, texts(16)), rel=1e-2)
    unfused = divergence(path, texts(4), onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL)
    assert unfused < 1.2 * report.error < 4 * 4.0**-bits + 2e-4

    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "b.onnx"), 3
    onnxruntime.InferenceSession(path, options)
    counts = Counter(node.op_type for node in onnx.load(tmp_path / "b.onnx").graph.node)
    assert (counts["MatMulNBits"], counts["DequantizeLinear"]) == (3, 0)


def test_a_budget_on_kl_holds_on_unseen_tokens(tmp_path):
    report = export(path := tmp_path / "a.onnx", max_error=0.002)
    assert 0.001 < divergence(path, texts(8, seed=1)) < 0.0021
    assert report.size < 0.25 * report.original_size
    assert "the opset rose from 18 to 21" in report.notes


@pytest.mark.skipif(not shutil.which("npm"), reason="needs Node.js")
@pytest.mark.soak
def test_a_packed_tied_table_keeps_its_error_in_webassembly(tmp_path):
    report, [batch] = export(path := tmp_path / "a.onnx", bits=5), texts(1)
    expected = nw.Net(MODEL).run(batch)["logits"]
    [[logits]] = run_in_wasm([path], batch)
    assert kl(expected, np.reshape(logits, expected.shape)).mean() < 1.3 * report.error


def test_kl_survives_masked_and_huge_logits():
    expected, actual = normal(3, 50) * 300, normal(3, 50, seed=1) * 8
    expected[:, 7] = actual[:, 7] = -np.inf
    p, q = (torch.tensor(np.delete(a, 7, 1)).double().log_softmax(-1) for a in (expected, actual))
    np.testing.assert_allclose(kl(expected, actual), (p.exp() * (p - q)).sum(-1), rtol=1e-5)
