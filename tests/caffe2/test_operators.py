"""Each operator and argument against what real Caffe2 computed (make_cases.py)."""

from collections import defaultdict

import numpy as np
import pytest

import netwright as nw
from netwright.caffe2._lowering import OPERATORS
from tests.caffe2.nets import FIXTURES, MODELS, assert_close, netdef


def recorded(name):
    cases = defaultdict(dict)
    with np.load(FIXTURES / name) as file:
        for key, array in file.items():
            title, _, part = key.partition("|")
            cases[title][part] = array
    return cases


CASES, DNNLOWP_CASES = recorded("cases.npz"), recorded("dnnlowp.npz")


def side(case, prefix):
    return {key.removeprefix(prefix): a for key, a in case.items() if key.startswith(prefix)}


def run(case, folder, opset=None):
    for half in "init", "predict":
        (folder / f"{half}_net.pb").write_bytes(case[half].tobytes())
    net, feeds, expected = nw.caffe2.load(folder), side(case, "in:"), side(case, "out:")
    for name in expected:
        net.expose(name)
    return nw.caffe2.to_onnx(net, sample=feeds, opset=opset).run(feeds), expected


def check(title, folder, opset=None):
    actual, expected = run(CASES[title], folder, opset)
    for name, array in expected.items():
        assert_close(
            actual[name], array, tolerance=1 if title.startswith("Int8") else 1e-4, title=title
        )


@pytest.mark.parametrize("kind", sorted({title.split()[0] for title in CASES}))
def test_matches_caffe2(kind, tmp_path):
    for title in (title for title in CASES if title.split()[0] == kind):
        check(title, tmp_path)


@pytest.mark.parametrize("title", DNNLOWP_CASES)
def test_matches_the_dnnlowp_engine(title, tmp_path):
    """Through all of a MobileNetV2, the result is within one step of Caffe2's."""
    actual, expected = run(case := DNNLOWP_CASES[title], tmp_path)
    for name, array in expected.items():
        assert_close(actual[name], array, tolerance=1.01 * case["step"])


@pytest.mark.parametrize("step", [19, pytest.param(1, marks=pytest.mark.soak)])
@pytest.mark.parametrize("opset", [13, 18, 22])
def test_other_opsets(opset, step, tmp_path):
    for title in list(CASES)[opset % 7 :: step]:
        if opset < 16 and title.startswith("SparseLengths"):
            with pytest.raises(
                nw.errors.ConversionError, match="opset 13, since it needs opset=16"
            ):
                check(title, tmp_path, opset)
        else:
            check(title, tmp_path, opset)


def test_every_lowering_is_compared_with_caffe2():
    used = {title.split()[0] for title in CASES}
    used |= {op.type for model in MODELS for op in netdef(FIXTURES / model / "predict_net.pb").op}
    assert {operator.lower for operator in OPERATORS.values()} == {OPERATORS[n].lower for n in used}
