import json

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import quantize_dynamic

import netwright as nw
from netwright.errors import ArgumentError, ExportError
from tests.exporter.models import batches, error, export, mlp, normal, with_weights
from tests.operator_cases import run

pytestmark = pytest.mark.usefixtures("no_costs")

PARAMETERS = 64 * 128 + 96 * 128 + 96 * 48


def bits_of(report):
    return {tensor.name: tensor.bits for tensor in report.tensors}


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 7, 8, 16])
def test_each_width_has_its_size_and_reports_the_files_error(bits, tmp_path):
    report, path = export(mlp(), tmp_path, bits=bits, samples=batches(8))
    assert report.size == path.stat().st_size < PARAMETERS * (bits + 0.6) / 8 + 6000
    assert set(bits_of(report).values()) == {bits}
    assert report.error == pytest.approx(error(mlp(), path, batches(8)), rel=1e-3)
    assert report.error < max(3 * 2.0**-bits, 1e-3)


@pytest.mark.parametrize("opset", [7, 9, 11, 13, 21])
@pytest.mark.parametrize("bits", [3, 8])
def test_the_opset_stays(opset, bits, tmp_path):
    _, path = export(model := mlp(opset=opset), tmp_path, bits=bits)
    assert nw.Net.load(path).opset == opset
    assert error(model, path, batches(2)) < 6 * 2.0**-bits


def test_samples_lower_the_error_at_equal_size(tmp_path):
    sizes, errors = [], []
    for samples in None, batches():
        report, path = export(mlp(), tmp_path, bits=4, samples=samples)
        sizes.append(report.size)
        errors.append(error(mlp(), path, batches(seed=1)))
    assert sizes[0] == pytest.approx(sizes[1], rel=0.01)
    assert errors[1] < 0.7 * errors[0]


def test_a_budget_holds_on_unseen_inputs_and_is_used(tmp_path):
    sizes = []
    for budget in 0.003, 0.03, 0.15:
        report, path = export(mlp(), tmp_path, max_error=budget, samples=batches())
        assert 0.7 * budget < error(mlp(), path, batches(seed=1)) < 1.05 * budget
        assert max(report.error, report.held_out_error) <= budget
        sizes.append(report.size)
    assert sizes == sorted(set(sizes), reverse=True)
    first = path.read_bytes()
    assert export(mlp(), tmp_path, max_error=0.15, samples=batches())[1].read_bytes() == first


def test_the_weight_that_matters_less_gets_fewer_bits(tmp_path):
    text = """g (float[N,64] x) => (float[N,256] y) <float faint = {0.01}> {
        a = MatMul(x, loud)  b = MatMul(x, quiet)  c = Mul(b, faint)  y = Add(a, c) }"""
    model = with_weights(text, {"loud": normal(64, 256), "quiet": normal(64, 256, seed=1)})
    bits = bits_of(export(model, tmp_path, max_error=0.01, samples=batches())[0])
    assert bits["quiet"] + 3 <= bits["loud"]


def test_an_unmet_budget_leaves_the_old_file(tmp_path):
    (tmp_path / "a.onnx").write_text("old")
    with pytest.raises(ExportError, match="best error reached is 0.5"):
        export(mlp(), tmp_path, max_error=0.1, samples=batches(), metric=lambda *_: 0.5)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_budget_of_zero_is_lossless(tmp_path):
    report, path = export(mlp(), tmp_path, max_error=0, samples=batches(4))
    assert report.error == error(mlp(), path, batches(4)) == 0


def test_a_metric_replaces_the_distance(tmp_path):
    def changed(expected, actual):
        pairs = zip(expected, actual, strict=True)
        return np.mean([e["y"].argmax(1) != a["y"].argmax(1) for e, a in pairs])

    report, path = export(mlp(), tmp_path, max_error=0.05, samples=batches(32), metric=changed)
    outputs = ([run(model, batch) for batch in batches(32)] for model in (mlp(), onnx.load(path)))
    assert report.error == changed(*outputs) <= 0.05
    assert report.size < PARAMETERS * 1.2


def test_masks_infinities_and_excluded_weights_stay_exact(tmp_path):
    weights = {
        "w": normal(64, 32),
        "kept.w": normal(32, 32),
        "mask": np.triu(np.full((32, 32), -1e9, "f"), 1),
    }
    weights["holes"] = np.where(np.eye(32) > 0, -np.inf, normal(32, 32, seed=1)).astype("f")
    text = """g (float[32,64] x) => (float[32,32] y) {
        a = MatMul(x, w)  b = MatMul(a, "kept.w")  c = Add(b, mask)
        d = Add(c, holes)  y = Softmax(d) }"""
    _, path = export(with_weights(text, weights), tmp_path, bits=4, exclude=["kept.*"])
    net = nw.Net.load(path)
    assert "w" not in net.weights
    for name in "kept.w", "mask", "holes":
        np.testing.assert_array_equal(net.weight(name), weights[name])
    with pytest.raises(ArgumentError, match="Did you mean 'kept.w'"):
        export(with_weights(text, weights), tmp_path, bits=4, exclude=["kept_w"])


def test_a_tied_table_is_quantised_once_and_unread_rows_are_kept(tmp_path):
    text = """g (int64[N] ids) => (float[N,64] rows, float[N,500] scores) {
        rows = Gather(table, ids)  head = Transpose(table)  scores = MatMul(rows, head) }"""
    model = with_weights(text, {"table": normal(500, 64)})
    samples = [{"ids": np.arange(50) + 10 * (n % 6)} for n in range(8)]
    report, path = export(model, tmp_path, max_error=0.03, samples=samples)
    assert report.size < 500 * 64 * 1.1
    assert report.tensors[0].coverage == 100 / 500
    assert error(model, path, [{"ids": np.arange(100, 500)}]) < 0.033


def test_a_weight_in_a_subgraph_is_quantised(tmp_path):
    text = """g (float[N,64] x, bool flag) => (float[N,256] y) {
        y = If(flag) <then_branch = yes () => (float[N,256] t) { t = MatMul(x, inner) },
            else_branch = no () => (float[N,256] e) { e = MatMul(x, outer) }> }"""
    model = with_weights(text, {"outer": normal(64, 256)})
    inner = onnx.numpy_helper.from_array(normal(64, 256, seed=1), "inner")
    model.graph.node[0].attribute[0].g.initializer.append(inner)
    taken, other = (
        [batch | {"flag": np.array(flag)} for batch in batches(8)] for flag in (True, False)
    )
    report, path = export(model, tmp_path, max_error=0.1, samples=taken)
    assert bits_of(report)["inner"] < 8 <= bits_of(report)["outer"]
    assert max(error(model, path, taken), error(model, path, other)) <= 0.1
    for own in report, export(model, tmp_path, bits=4, samples=taken)[0]:
        assert any("never reach 'outer'," in note for note in own.notes)


def test_float16_and_quantised_models(tmp_path):
    halves = batches(8, dtype=np.float16)
    report, path = export(mlp("float16"), tmp_path, bits=6, samples=halves)
    assert report.size < 0.55 * report.original_size
    assert error(mlp("float16"), path, halves) < 0.05

    onnx.save(mlp(), source := tmp_path / "float.onnx")
    quantize_dynamic(source, quantised := tmp_path / "int8.onnx")
    report = nw.export(quantised, path, max_error=0.02, samples=batches(8))
    assert report.size <= report.original_size
    assert error(onnx.load(quantised), path, batches(8)) <= 0.02


def test_random_operators_are_seeded_only_for_measuring(tmp_path):
    text = """g (float[N,64] x) => (float[N,128] y) {
        a = MatMul(x, w)  noise = RandomNormalLike(a)  y = Add(a, noise) }"""
    report, path = export(
        with_weights(text, {"w": normal(64, 128)}), tmp_path, max_error=0.02, samples=batches(8)
    )
    assert 0 < report.error <= 0.02
    assert not next(
        n for n in onnx.load(path).graph.node if n.op_type == "RandomNormalLike"
    ).attribute


def test_a_changed_output_shape_is_over_budget(tmp_path):
    text = """g (float[N,64] x) => (int64[2,M] places, float[N,128] y) <float zero = {0}> {
        a = MatMul(x, deciding)  b = Greater(a, zero)  places = NonZero(b)
        y = MatMul(x, other) }"""
    model = with_weights(text, {"deciding": normal(64, 32), "other": normal(64, 128)})
    report, path = export(model, tmp_path, max_error=0.05, samples=batches(8))
    assert bits_of(report)["other"] < 8
    for batch in batches(8):
        assert run(onnx.load(path), batch)["places"].shape == run(model, batch)["places"].shape


def test_command_line(cli, tmp_path):
    onnx.save(mlp(), source := tmp_path / "in.onnx")
    files = [tmp_path / f"{n}.npz" for n in range(4)]
    for file, batch in zip(files, batches(4), strict=True):
        np.savez(file, **batch)
    command = ["export", source, "-o", out := tmp_path / "out.onnx"]
    plot = ["--plot", tmp_path / "plot.png", "--json"]
    report = json.loads(cli(*command, "--max-error", 0.05, "--samples", *files, *plot).stdout)
    assert report["error"] == pytest.approx(error(mlp(), out, batches(4)), rel=1e-3)
    assert min(report["latency"], report["original_latency"]) > 0
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert "an estimate" in cli(*command, "--bits", 8).stdout

    np.savez(files[1], x=np.zeros((2, 63), "f"))
    refusal = cli(*command, "--bits", 8, "--samples", *files, status=1).stderr
    assert "1.npz: 'x' has shape [2, 63]" in refusal
    assert "float32 [N, 64]" in refusal
