"""A scheme is one class and one line that lists it: the search needs no word about it."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from netwright._onnx.rewrite import Rewriter
from netwright.exporter import _search
from netwright.exporter._schemes import SCHEMES
from netwright.exporter._schemes._scheme import Description, Format, Quantised, Scheme
from tests.exporter.models import batches, error, export, normal, with_weights

RANK = 4


@dataclass(frozen=True)
class Factors(Quantised):
    left: np.ndarray
    right: np.ndarray

    def describe(self):
        return Description("low rank", self.left.nbytes + self.right.nbytes, "float32")


class LowRank(Scheme):
    """Stores a MatMul's weight as two thin matrices, and multiplies with each in turn."""

    def formats(self, weight):
        return [Format(self, 32)]

    def fixed(self, weight, bits):
        return None

    def size(self, weight, format):
        return 4 * RANK * (weight.rows + weight.columns)

    def time(self, weight, format):
        return super().time(weight, format) / 10

    def losses(self, weight, formats):
        return np.ones(len(formats))

    def quantise(self, weight, format):
        left, sizes, right = np.linalg.svd(weight.tensor.numpy())
        return Factors(weight, format, left[:, :RANK] * sizes[:RANK], right[:RANK].copy())

    def rewrite(self, model, chosen):
        with Rewriter(model) as op:
            for factors in chosen:
                node = factors.weight.uses[0].node
                thin = op.MatMul(op.existing(node.inputs[0].name), factors.left)
                op.replace(node.outputs[0].name, op.MatMul(thin, factors.right))


@pytest.mark.usefixtures("no_costs")
@pytest.mark.parametrize("optimize", SCHEMES)
def test_a_new_scheme_is_chosen_where_it_suits(optimize, tmp_path, monkeypatch):
    monkeypatch.setitem(SCHEMES, optimize, [*SCHEMES[optimize], LowRank])
    text = "g (float[N,64] x) => (float[N,96] y) { a = MatMul(x, thin)  y = MatMul(a, full) }"
    weights = {"thin": normal(64, RANK) @ normal(RANK, 256), "full": normal(256, 96)}
    model = with_weights(text, weights)
    report, path = export(model, tmp_path, max_error=0.03, samples=batches(), optimize=optimize)
    assert [tensor.name for tensor in report.tensors if tensor.precision == "low rank"] == ["thin"]
    assert error(model, path, batches(4, seed=1)) <= 1.05 * 0.03


class FirstRows(LowRank):
    """Exact for a weight whose other rows are zero, though its format is narrow."""

    def formats(self, weight):
        return [Format(self, 4)]

    def losses(self, weight, formats):
        return np.square(weight.tensor.numpy()[RANK:]).sum()[None]

    def quantise(self, weight, format):
        rows = weight.tensor.numpy()
        return Factors(weight, format, np.eye(len(rows), RANK, dtype="f"), rows[:RANK].copy())


@pytest.mark.usefixtures("no_costs")
def test_an_exact_format_does_not_make_its_weight_look_unreached(tmp_path, monkeypatch):
    monkeypatch.setitem(SCHEMES, "size", [FirstRows])
    weight = normal(64, 96) * (np.arange(64) == 0)[:, None]
    model = with_weights("g (float[N,64] x) => (float[N,96] y) { y = MatMul(x, w) }", {"w": weight})
    report, _ = export(model, tmp_path, max_error=0.01, samples=batches())
    assert report.tensors[0].precision == "low rank"
    assert not any("never reach" in note for note in report.notes)


def test_the_search_imports_no_scheme():
    source = "".join(path.read_text() for path in Path(_search.__file__).parent.glob("*.py"))
    imported = set(re.findall(r"exporter\._schemes(?:\.| import )(\w+)", source))
    assert imported == {"_scheme", "_target", "_weights", "_workload", "_cost"}
