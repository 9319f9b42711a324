"""`set_shape` on PyTorch's exports of many layers: as PyTorch at other sizes, or refused."""

import numpy as np
import pytest
import torch

import netwright as nw
from tests.graph.layers import Layer, frozen, layers, outcome

LAYERS = layers()


def check(name, shape, dynamo):
    freeable, module = LAYERS[name]
    model = frozen(module, shape, dynamo)
    for axes in "NT" if freeable != "NT" else ["NT"]:
        result = outcome(module, model, shape, axes)
        assert result == "right" if axes in freeable else result != "wrong", result


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_from_the_older_exporter(name):
    check(name, (1, 12, 8) if len(name) % 2 else (2, 8, 8), dynamo=False)


@pytest.mark.soak
@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_at_another_batch(name, dynamo):
    check(name, (4, 12, 8), dynamo)


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.soak)])
@pytest.mark.parametrize("rows", [1, 3])
def test_an_lstm_with_its_batch_second(rows, dynamo):
    module = Layer(lambda m, h, b, t: m.parts[0](h)[0], torch.nn.LSTM(8, 4, 2))
    net = nw.Net(frozen(module, (6, rows, 8), dynamo))
    net.set_shape("x", ["T", "N", 8])
    x = torch.randn(9, 5, 8)
    np.testing.assert_allclose(net.run({"x": x.numpy()})["y"], module(x).detach(), atol=1e-5)
