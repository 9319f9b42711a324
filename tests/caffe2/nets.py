"""Nets that real Caffe2 made, and small ones written as text."""

from pathlib import Path

import numpy as np

import netwright as nw
from netwright.caffe2._schema import NetDef

FIXTURES = Path(__file__).parent / "fixtures"
MODELS = sorted(file.parent.name for file in FIXTURES.glob("*/inputs.npz"))


def arrays(model, name):
    with np.load(FIXTURES / model / f"{name}.npz") as file:
        return dict(file)


def netdef(path):
    return NetDef.FromString(Path(path).read_bytes())


def op(kind, inputs, outputs, rest=""):
    """Spell an operator. Blobs are separated by spaces."""
    ends = [f'input: "{b}"' for b in inputs.split()] + [f'output: "{b}"' for b in outputs.split()]
    return f'op {{ type: "{kind}" {" ".join(ends)} {rest} }}\n'


def from_text(folder, predict, init=None):
    for name, text in ("predict", predict), ("init", init):
        if text is not None:
            (folder / f"{name}_net.pbtxt").write_text(text)
    return nw.caffe2.load(folder / "predict_net.pbtxt", init and folder / "init_net.pbtxt")


def run(net, feeds):
    return nw.caffe2.to_onnx(net, sample=feeds).run(feeds)


def assert_close(actual, expected, *, tolerance=1e-4, title=""):
    if expected.dtype.kind == "S":
        assert actual.tolist() == np.char.decode(expected, "utf-8", "backslashreplace").tolist()
        return
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=1e-5, err_msg=title)
    elif tolerance >= 1:
        assert np.abs(actual.astype(int) - expected).max() <= tolerance, title
    else:
        np.testing.assert_array_equal(actual, expected, err_msg=title)
