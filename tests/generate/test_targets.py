"""Decoders for each target, with and without samples."""

import json

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch

import netwright as nw
from netwright.errors import ArgumentError
from netwright.exporter._fusions._attention import fuse_attention
from tests.generate import browser
from tests.generate.models import GROUPED, VOCABULARY, decoder, t5

export = nw.integrations.transformers.export


def divergence(model, file):
    """Return the mean KL divergence on a left-padded batch of random tokens."""
    ids = torch.randint(3, VOCABULARY, (6, 40), generator=torch.Generator().manual_seed(1))
    mask = (torch.arange(40) >= torch.arange(6)[:, None]).long()
    given = {"input_ids": ids, "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1) * mask}
    session = onnxruntime.InferenceSession(file)
    past = session.get_inputs()[3:]
    feeds = {i.name: np.zeros((6, i.shape[1], 0, i.shape[3]), np.float32) for i in past}
    actual = session.run(["logits"], feeds | {n: t.numpy() for n, t in given.items()})[0]
    with torch.no_grad():
        expected = model(**given).logits.log_softmax(-1)
    nats = (expected.exp() * (expected - torch.from_numpy(actual).log_softmax(-1))).sum(-1)
    return nats[mask.bool()].mean().item()


def llama(width=256):
    sizes = {"hidden_size": width, "intermediate_size": 512, "max_position_embeddings": 48}
    model = decoder("llama", **GROUPED | sizes, tie_word_embeddings=True)
    for weight in model.parameters():
        weight.data *= 0.2 if weight.ndim > 1 else 1
    return model


def test_without_samples_a_decoder_keeps_its_budget_and_fuses_its_attention(tmp_path):
    report = export(model := llama(), tmp_path, max_error=0.01, optimize="speed")
    assert "wrote itself" in str(report)
    assert report.operators["com.microsoft.RotaryEmbedding"] == 2
    assert report.operators["com.microsoft.MultiHeadAttention"] == 1
    assert 1e-4 < divergence(model, tmp_path / "onnx/model.onnx") < 0.012


@pytest.mark.parametrize("bits", [4, pytest.param(6, marks=pytest.mark.soak)])
def test_projections_of_one_width_are_packed(tmp_path, bits):
    report = export(model := llama(768), tmp_path, bits=bits, optimize="speed")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "loaded.onnx")
    onnxruntime.InferenceSession(file := tmp_path / "onnx/model.onnx", options)
    kinds = [node.op_type for node in onnx.load(tmp_path / "loaded.onnx").graph.node]
    assert kinds.count("MatMulNBits") == 5  # QKV, the output, gate and up, down, and the head
    assert divergence(model, file) < 3 * report.error < 4.0 ** (4 - bits)


@pytest.mark.soak
@pytest.mark.parametrize("kind", ["gpt2", "qwen3", "gemma3_text", "phi3", "gpt_neox"])
def test_fused_attention_computes_what_was_traced(tmp_path, kind):
    export(decoder(kind, **({} if kind in ("gpt2", "gpt_neox") else GROUPED)), tmp_path)
    fuse_attention(fused := ir.load(file := tmp_path / "onnx/model.onnx"))
    ir.save(fused, tmp_path / "fused.onnx")
    assert "MultiHeadAttention" in {node.op_type for node in fused.graph}
    traced, fused = map(onnxruntime.InferenceSession, (file, tmp_path / "fused.onnx"))
    rng = np.random.default_rng(0)
    for past, new in (0, 5), (4, 1), (3, 2):
        feeds = {
            "input_ids": rng.integers(VOCABULARY, size=(2, new)),
            "attention_mask": (np.arange(past + new) >= [[0], [past // 2]]).astype(np.int64),
            "position_ids": np.arange(past, past + new) + np.array([[0], [1]]),
        }
        for i in traced.get_inputs()[3:]:
            feeds[i.name] = rng.standard_normal((2, i.shape[1], past, i.shape[3]), np.float32)
        for expected, actual in zip(traced.run(None, feeds), fused.run(None, feeds), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=1e-4)


def test_for_the_web_it_is_q8_with_its_tied_table_stored_once(tmp_path):
    (tmp_path / "onnx").mkdir()
    report = export(model := llama(), tmp_path, bits=8, optimize="speed", target="web")
    (file,) = (tmp_path / "onnx").iterdir()
    config = json.loads((tmp_path / "config.json").read_text())
    assert (file.name, config["transformers.js_config"]) == (
        "model_quantized.onnx",
        {"dtype": "q8"},
    )
    assert report.operators["MatMulInteger"] == 8
    assert not any("." in name for name in report.operators)
    assert report.size < 0.3 * report.original_size
    assert 0 < divergence(model, file) < 0.005


def test_an_encoder_decoder_still_needs_samples(tmp_path):
    with pytest.raises(ArgumentError, match="needs samples"):
        export(t5(), tmp_path, max_error=0.1)


@pytest.mark.soak
@pytest.mark.skipif(not browser.CHROMIUM, reason="needs Chromium")
@pytest.mark.parametrize("optimize", ["size", "speed"])
def test_chromium_finds_the_file_and_generates_the_models_tokens(tmp_path, optimize):
    browser.install()
    export(model := llama(), tmp_path / "model", bits=8, optimize=optimize, target="web")
    found = browser.in_browser(tmp_path / "model", ids=[5, 9, 200, 17], tokens=8)["output"]
    with torch.no_grad():
        logits = model(torch.tensor([found])).logits[0, 3:-1]
    chosen = logits[range(8), found[4:]]
    assert (logits.max(1).values - chosen < 0.1 * logits.std()).all()
