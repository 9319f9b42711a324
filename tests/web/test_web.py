"""Exported files give the same outputs in onnxruntime-web as in ONNX Runtime for Python."""

import functools
import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import netwright as nw
from tests.exporter.handmade import Graph, distance, normal, residual

pytestmark = [
    pytest.mark.skipif(not shutil.which("npm"), reason="needs Node.js"),
    pytest.mark.usefixtures("no_costs"),
]

HERE = Path(__file__).parent


class Captioner(nn.Module):
    """A convolution, a tied table, a bag and matrix products: each is stored its own way."""

    def __init__(self):
        super().__init__()
        self.eye = nn.Sequential(nn.Conv2d(16, 64, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.words = nw.Embedding(300, 64)
        self.tags = nw.EmbeddingBag(200, 64)
        self.mix = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64))

    def forward(self, image, words, tags, offsets):
        scene = self.eye(image) + self.tags(tags, offsets)
        hidden = self.mix(self.words(words) + scene.unsqueeze(1))
        return hidden @ self.words.weight.T, scene


def batch(size):
    return {
        "image": torch.randn(size, 16, 6, 6),
        "words": torch.randint(300, (size, 9)),
        "tags": torch.randint(200, (5 * size,)),
        "offsets": torch.arange(size) * 5,
    }


@functools.cache
def install():
    command = ["npm", "install", "--no-package-lock", "--ignore-scripts", "--no-audit", "--no-fund"]
    subprocess.run(command, cwd=HERE, check=True)


def run_in_wasm(paths, feeds):
    install()
    tensors = {
        name: {"type": array.dtype.name, "dims": array.shape, "data": array.ravel().tolist()}
        for name, array in feeds.items()
    }
    command = ["node", HERE / "run.js", *paths]
    return json.loads(subprocess.check_output(command, input=json.dumps(tensors), text=True))


@pytest.mark.soak
def test_every_precision_runs_in_webassembly(tmp_path):
    torch.manual_seed(0)
    samples = [batch(16) for _ in range(8)]
    paths = [tmp_path / "lossless.onnx"]
    nw.export(Captioner(), paths[0], samples=samples)
    samples = [{name: tensor.numpy() for name, tensor in sample.items()} for sample in samples]
    for options in [*({"bits": bits} for bits in (2, 3, 4, 5, 6, 7, 8, 16)), {"max_error": 0.05}]:
        paths.append(tmp_path / f"{len(paths)}.onnx")
        assert nw.export(paths[0], paths[-1], samples=samples, **options).error > 0

    feeds = {name: tensor.numpy() for name, tensor in batch(3).items()}
    for path, outputs in zip(paths, run_in_wasm(paths, feeds), strict=True):
        for expected, actual in zip(nw.Net.load(path).run(feeds).values(), outputs, strict=True):
            assert distance([expected.ravel()], [np.array(actual)]) < 1e-4, path


def test_files_for_speed_keep_their_error_in_webassembly(tmp_path):
    """The web build has other integer kernels, and none for some of the fused operators."""
    g = Graph()
    scene = g.Gemm(g.Flatten(residual(g)), g.random(512, 40), g.random(512), transB=1)
    tokens = g.LayerNormalization(g.Add("tokens", g.Unsqueeze(scene, [1])), np.ones(512))
    y = g.MatMul(g.Relu(g.MatMul(tokens, g.random(512, 512))), g.random(512, 256))
    inputs = {"x": ["N", 16, 24, 24], "tokens": ["N", 9, 512]}
    original = g.save(tmp_path / "float.onnx", inputs, y, scene)
    pairs = zip(normal(4, 16, 24, 24, count=9), normal(4, 9, 512, count=9, seed=2), strict=True)
    feeds, *samples = [image | {"tokens": text["x"]} for image, text in pairs]

    choices = {"bits": 8}, {"bits": 4}, {"max_error": 0.1}
    paths = [tmp_path / f"{number}.onnx" for number in range(len(choices))]
    reports = [
        nw.export(original, path, samples=samples, optimize="speed", **options)
        for path, options in zip(paths, choices, strict=True)
    ]
    assert {"QLinearConv", "MatMulInteger"} <= reports[0].operators.keys()
    assert "int8, calibrated" in {t.computes_in for t in reports[2].tensors if len(t.shape) == 2}
    expected = [array.ravel() for array in nw.Net.load(original).run(feeds).values()]
    for report, outputs in zip(reports, run_in_wasm(paths, feeds), strict=True):
        assert distance(expected, list(map(np.array, outputs))) < 1.15 * report.held_out_error
