"""What a report claims is true, and what could not be measured or done is said."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import netwright as nw
from netwright._onnx import storage
from netwright.errors import ArgumentError
from netwright.exporter._schemes import _codes, _moments
from netwright.exporter._search import _calibration, _propose
from tests.exporter.models import batches, error, export, mlp, normal, with_weights
from tests.operator_cases import run

pytestmark = pytest.mark.usefixtures("no_costs")


def layer(bias=0.0):
    text = "g (float[N,64] x) => (float[N,96] y) { y = Gemm(x, w, b) }"
    return with_weights(text, {"w": normal(64, 96), "b": np.full(96, bias, "f")})


@pytest.mark.parametrize(
    "rows",
    [np.full((4, 64), np.nan, "f"), np.zeros((0, 64), "f"), np.zeros((4, 64), "f")],
    ids=["nan", "empty", "zeros"],
)
def test_samples_that_measure_nothing_claim_nothing(rows, tmp_path):
    samples = [{"x": rows}] * 8
    with pytest.warns(UserWarning, match="measure nothing"):
        report, _ = export(layer(1), tmp_path, bits=2, samples=samples)
    assert report.error is None
    with pytest.warns(UserWarning, match="measure nothing"):
        _, path = export(layer(1), tmp_path, max_error=2e-4, samples=samples)
    assert error(layer(1), path, batches(2)) <= 2e-4


def test_blank_batches_never_do_all_the_validating(tmp_path):
    samples = [b if n % 2 == 0 else {"x": b["x"][:0]} for n, b in enumerate(batches(24))]
    _, path = export(layer(), tmp_path, max_error=0.02, samples=samples)
    assert error(layer(), path, batches(4, seed=1)) < 0.021


@pytest.mark.parametrize("shape", [(16, 24), (40, 56)])
def test_a_search_never_loses_to_a_fixed_width(shape, tmp_path):
    text = f"g (float[N,{shape[0]}] x) => (float[N,{shape[1]}] y) {{ y = MatMul(x, w) }}"
    model = with_weights(text, {"w": normal(*shape)})
    samples = [{"x": normal(64, shape[0], seed=n)} for n in range(16)]
    fixed = [export(model, tmp_path, bits=bits, samples=samples)[0] for bits in (4, 5, 6, 8, 16)]
    for budget in 0.002, 0.04, 0.15:
        smallest = min(report.size for report in fixed if report.error < 0.9 * budget)
        assert export(model, tmp_path, max_error=budget, samples=samples)[0].size <= smallest


@pytest.mark.parametrize(
    ("body", "has_estimate"),
    [
        ("flat = Flatten(ids)  rows = Cast<to = 7>(flat)", True),
        ("rows = Mul(ids, ids)", False),
    ],
)
def test_an_estimate_reads_many_rows_or_is_left_out(body, has_estimate, tmp_path):
    table = normal(300, 64)
    table[1] *= 1e-3 * (np.arange(64) % 2)
    text = f"g (int32[N,T] ids) => (float[N,T,64] y) {{ {body}  y = Gather(table, rows) }}"
    report, path = export(model := with_weights(text, {"table": table}), tmp_path, bits=4)
    if has_estimate:
        real = error(model, path, [{"ids": np.arange(300, dtype="i4")[None]}])
        assert report.estimated_error == pytest.approx(real, rel=0.2)
    else:
        assert report.estimated_error is None
        assert "a row or two of 'table'" in report.notes[0]


def test_what_was_skipped_has_a_note(tmp_path, monkeypatch):
    text = "g (float[N,F] x) => (float[N,96] y) { rows = Reshape(x, shape)  y = MatMul(rows, w) }"
    model = with_weights(text, {"w": normal(64, 96), "shape": np.array([0, 64])})
    assert "was not estimated" in export(model, tmp_path, bits=8)[0].notes[0]
    assert not export(model, tmp_path, bits=8, samples=batches(8))[0].notes

    few = {"samples": batches(4), "metric": lambda e, a: np.abs(e[0]["y"] - a[0]["y"]).mean()}
    notes = export(model, tmp_path, max_error=0.02, **few)[0].notes
    assert "no batch was held out" in notes[0]
    assert "too few batches" in notes[1]

    monkeypatch.setattr(_moments, "MOST_COLUMNS", 63)
    monkeypatch.setattr(_codes, "FOLDING_LIMIT", 1000)
    untuned, unfolded = export(model, tmp_path, bits=8, samples=batches(8))[0].notes
    assert "did not fully tune 'w'" in untuned
    assert "at every call" in unfolded

    monkeypatch.setattr(_propose, "_PATIENCE", 0)
    report, _ = export(mlp(), tmp_path, bits=16, samples=batches(8))
    assert "part of the error was not measured" in report.notes[0]


def test_layers_that_samples_cannot_tune_are_named(tmp_path):
    text = """g (float[N,32,6,6] x) => (float[N,8,7,7] y) {
        a = Conv(x, plain)  b = Conv<group = 4>(a, grouped)  y = ConvTranspose(b, up) }"""
    shapes = {"plain": (32, 32, 1, 1), "grouped": (32, 8, 1, 1), "up": (32, 8, 2, 2)}
    model = with_weights(text, {name: normal(*shape) for name, shape in shapes.items()})
    (note,) = export(model, tmp_path, bits=4, samples=[{"x": normal(8, 32, 6, 6)}])[0].notes
    assert "did not fully tune 'grouped', 'up':" in note


def test_weights_that_the_model_quantises_are_stored_as_codes(tmp_path):
    text = """g (float[N,64] x) => (float[N,96] y, float[N,96] z) {
        t = Transpose(w)  q = QuantizeLinear<axis = 1>(t, s, zero)
        d = DequantizeLinear<axis = 1>(q, s, zero)  y = Gemm(x, d)
        p = QuantizeLinear<axis = 1>(v, s, zero)  e = DequantizeLinear<axis = 1>(p, s, zero)
        both = Add(e, v)  z = MatMul(x, both) }"""
    scales = {"s": np.linspace(0.004, 0.01, 96, dtype="f"), "zero": np.zeros(96, "i1")}
    model = with_weights(text, {"w": normal(96, 64), "v": normal(64, 96)} | scales)
    report, path = export(model, tmp_path)
    assert report.size < 64 * 96 * 5 + 1500
    assert error(model, path, batches(1)) == 0


@pytest.mark.parametrize(
    "text",
    [
        "g (bfloat16[N,64] x) => (bfloat16[N,96] y) { a = MatMul(x, w)  y = Tanh(a) }",
        """g (float[N,64] x) => (float[N,96] y) {
            wide = Cast<to = 1>(w)  a = MatMul(x, wide)  y = Tanh(a) }""",
    ],
    ids=["throughout", "stored"],
)
def test_bfloat16_weights_are_computed_in_float32(text, tmp_path):
    weight = normal(64, 96).astype(ml_dtypes.bfloat16)
    model, (batch,) = with_weights(text, {"w": weight}), batches(1)
    expected = np.tanh(batch["x"] @ weight.astype("f"))
    report, path = export(model, tmp_path)
    assert report.size < weight.nbytes + 400
    np.testing.assert_allclose(run(onnx.load(path), batch)["y"], expected, atol=1e-5)

    report, path = export(model, tmp_path, bits=8, samples=batches(8))
    assert report.size < 0.65 * weight.nbytes
    np.testing.assert_allclose(run(onnx.load(path), batch)["y"], expected, atol=0.03)


def test_weights_above_the_limit_of_one_file_go_to_a_data_file(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "_INLINE_LIMIT", 20_000)
    report, path = export(mlp(), tmp_path, max_error=0.01, samples=batches())
    assert len(files := list(tmp_path.iterdir())) == 2
    assert report.size == sum(file.stat().st_size for file in files)
    assert report.error == pytest.approx(error(mlp(), path, batches()), rel=1e-3)

    monkeypatch.undo()
    export(mlp(), tmp_path)
    assert list(tmp_path.iterdir()) == [path], "the earlier export's data file goes with it"


def test_a_pickle_is_never_loaded(tmp_path):
    (path := tmp_path / "model.pt").write_bytes(b"PK\x03\x04" + bytes(60))
    with pytest.raises(ArgumentError, match=r"torch.jit.load\(path\).*TorchScript"):
        nw.export(path, tmp_path / "a.onnx")


def test_a_metric_gets_plain_arrays_however_it_reads_large_outputs(tmp_path):
    text = "g (float[N,64] x) => (float[N,2100] y) { y = MatMul(x, w) }"
    model, seen = with_weights(text, {"w": normal(64, 2100)}), {}

    def metric(expected, actual):
        ways = [lambda d: d["y"], lambda d: {**d}["y"], lambda d: next(iter(d.values()))]
        for e, a in zip(expected, actual, strict=True):
            read = ways[e.index % 3]
            seen[e.index] = read(e), read(a)
        return 0.0

    _, path = export(model, tmp_path, bits=4, samples=batches(6), metric=metric)
    for index, batch in enumerate(batches(6)):
        outputs = [run(own, batch)["y"] for own in (model, onnx.load(path))]
        np.testing.assert_allclose(seen[index], outputs, atol=1e-5)


@pytest.mark.parametrize("options", [{"opset": 21}, {"bits": 4, "optimize": "speed"}])
def test_metadata_is_kept(options, tmp_path):
    onnx.helper.set_model_props(model := mlp(), {"classes": "a,b"})
    _, path = export(model, tmp_path, outputs=["y"], **options)
    assert {item.key: item.value for item in onnx.load(path).metadata_props} == {"classes": "a,b"}


def test_a_large_models_layers_are_calibrated_in_turns(tmp_path, monkeypatch):
    at_once = export(mlp(), tmp_path, bits=4, samples=batches(8))[1].read_bytes()
    monkeypatch.setattr(_calibration, "_BYTES_AT_ONCE", 30_000)
    assert export(mlp(), tmp_path, bits=4, samples=batches(8))[1].read_bytes() == at_once
