"""Budgets on accuracy, the outputs that are kept, and the report that explains the result."""

import json
import re

import numpy as np
import onnx
import pytest

import netwright as nw
from netwright.errors import ArgumentError
from tests.exporter.models import batches, export, normal, with_weights
from tests.operator_cases import run

pytestmark = pytest.mark.usefixtures("no_costs")


def classifier(last="Identity", classes=5):
    text = f"""g (float[N,64] x, float[N,64] hint) => (float[N,{classes}] y, float[N,400] extra) {{
        a = MatMul(x, first)  b = Tanh(a)  c = MatMul(b, second)  y = {last}(c)
        d = Add(x, hint)  extra = MatMul(d, head) }}"""
    shapes = {"first": (64, 256), "second": (256, classes), "head": (64, 400)}
    return with_weights(text, {name: normal(*shape) for name, shape in shapes.items()})


def labelled(model, count, size, seed=0):
    """Return batches, and labels that the model mostly gets right."""
    rng = np.random.default_rng(seed)
    samples = [dict.fromkeys(["x", "hint"], x) for x in rng.standard_normal((count, size, 64), "f")]
    answers = [answer(model, batch) for batch in samples]
    return samples, [np.where(rng.random(size) < 0.05, 0, own) for own in answers]


def answer(model, batch):
    scores = run(model, batch)["y"]
    return scores.argmax(1) if scores.shape[1] > 1 else (scores[:, 0] > 0.5).astype(int)


def loss(model, path):
    (batch,), (labels,) = labelled(model, 1, 30_000, seed=1)
    written = onnx.load(path)
    feeds = {value.name: batch[value.name] for value in written.graph.input}
    return np.mean(answer(model, batch) == labels) - np.mean(answer(written, feeds) == labels)


@pytest.mark.parametrize(("last", "classes", "count"), [("Identity", 5, 1), ("Sigmoid", 1, 16)])
def test_a_budget_on_accuracy_holds_on_unseen_data(last, classes, count, tmp_path):
    samples, labels = labelled(model := classifier(last, classes), count, 4096 // count)
    options = {"metric": "accuracy", "labels": labels, "outputs": ["y"]}
    report, path = export(model, tmp_path, max_error=0.02, samples=samples, **options)
    assert 0.003 < loss(model, path) <= 0.02
    assert report.size < 64 * 256 * 1.25
    assert not any("too few" in note for note in report.notes)


@pytest.mark.parametrize("own", [False, True], ids=["built in", "a function"])
def test_too_few_samples_are_named_and_the_budget_still_holds(own, tmp_path):
    samples, labels = labelled(model := classifier("Softmax"), 16, 8)

    def lost(expected, actual):
        return np.mean(
            [
                (e["y"].argmax(1) == labels[e.index]) * 1 - (a["y"].argmax(1) == labels[e.index])
                for e, a in zip(expected, actual, strict=True)
            ]
        )

    options = {"metric": lost} if own else {"metric": "accuracy", "labels": labels}
    with pytest.warns(UserWarning, match=r"too few.*Give [\d,]+ samples"):
        report, path = export(model, tmp_path, max_error=0.01, samples=samples, **options)
    assert loss(model, path) <= 0.01
    assert report.size < 0.4 * report.original_size


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": None}, "needs labels"),
        ({"metric": None}, "only for metric"),
        ({"metric": "f1"}, 'Give "accuracy"'),
        ({"labels": "target"}, "labels is a str"),
        ({"labels": [np.zeros(4)]}, "has 1 items, but samples has 2"),
        ({"labels": [np.zeros(3)] * 2}, r"labels\[0\] has shape \[3\]"),
        ({"labels": [np.zeros(4), np.full(4, 5)]}, r"labels\[1\] has classes 5 to 5"),
        ({"labels": [np.full(4, 0.5)] * 2}, "whole class numbers"),
        ({"outputs": ["extr"]}, "Did you mean 'extra'"),
        ({"outputs": []}, "Name each once"),
        ({"optimize": "fast"}, '"size" or "speed"'),
    ],
)
def test_usage_errors(change, message, tmp_path):
    samples, labels = labelled(classifier(), 2, 4)
    options = {"samples": samples, "metric": "accuracy", "labels": labels, "bits": 8}
    with pytest.raises(ArgumentError, match=message):
        export(classifier(), tmp_path, **options | change)
    assert not list(tmp_path.iterdir())


def test_outputs_that_are_not_kept_cost_nothing(tmp_path):
    (batch,), _ = labelled(classifier(), 1, 4)
    report, path = export(classifier(), tmp_path, outputs=["y"], samples=[batch])
    net = nw.Net.load(path)
    assert (net.inputs, net.outputs, set(net.weights)) == (["x"], ["y"], {"first", "second"})
    assert "['hint']" in report.notes[0]
    np.testing.assert_array_equal(net.run({"x": batch["x"]})["y"], run(classifier(), batch)["y"])
    export(classifier(), tmp_path, outputs=["extra", "y"])
    assert nw.Net.load(path).outputs == ["extra", "y"]


def test_the_report_says_where_bytes_and_error_are_and_fits_a_terminal(tmp_path):
    names = [f"a.very.long.name.of.a.module.inside.another.module.layer{n}" for n in range(40)]
    body = " ".join(f'p{n} = MatMul(x, "{name}")' for n, name in enumerate(names))
    text = f"""g (float[N,64] x) => (float[N,16] y, float[N,64] z) {{ {body}
        y = Sum({", ".join(f"p{n}" for n in range(40))})  z = MatMul(x, mask) }}"""
    weights = {name: normal(64, 16, seed=n) * (9 if n == 33 else 1) for n, name in enumerate(names)}
    model = with_weights(text, weights | {"mask": np.tri(64, dtype="f")})
    report, _ = export(model, tmp_path, bits=8, samples=batches(8), exclude=["*layer0"])
    assert report.output_errors == {"y": report.error, "z": 0}
    assert sum(tensor.error_share for tensor in report.tensors) == pytest.approx(1)
    assert max(report.tensors, key=lambda tensor: tensor.error_share).name == names[33]
    assert list(report.kept_exact) == ["mask", names[0]]
    lines = str(report).splitlines()[1:]
    assert len(lines) < 30
    assert max(map(len, lines)) <= 100
    assert re.search(r"layer33 .* [5-8]\d%", str(report))


def test_command_line(cli, tmp_path):
    onnx.save(model := classifier(), source := tmp_path / "in.onnx")
    samples, labels = labelled(model, 2, 600)
    files = [tmp_path / f"{n}.npz" for n in range(2)]
    for file, batch, own in zip(files, samples, labels, strict=True):
        np.savez(file, **batch)
        np.savez(file.with_suffix(".both.npz"), **batch, target=own)
        np.save(file.with_suffix(".npy"), own)
    command = ["export", source, "-o", out := tmp_path / "out.onnx", "--outputs", "y"]
    command += ["--metric", "accuracy", "--max-error", 0.03, "--optimize", "speed"]
    apart = ["--samples", *files, "--labels", *(file.with_suffix(".npy") for file in files)]
    report = json.loads(cli(*command, *apart, "--json", "--plot", tmp_path / "a.svg").stdout)
    assert (report["metric"], report["optimize"]) == ("loss of top-1 accuracy", "speed")
    assert loss(model, out) <= 0.03
    assert "time, ms" in (tmp_path / "a.svg").read_text()

    first, both = out.read_bytes(), [file.with_suffix(".both.npz") for file in files]
    assert "is left" in cli(*command, "--samples", *both, "--labels", "target").stdout
    assert out.read_bytes() == first
    assert "no file" in cli(*command, "--samples", *both, "--labels", "y", status=1).stderr
