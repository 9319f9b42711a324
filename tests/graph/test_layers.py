"""`set_shape` on PyTorch's exports of many layers: as PyTorch at other sizes, or refused."""

import pytest

from tests.graph.layers import frozen, layers, outcome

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
