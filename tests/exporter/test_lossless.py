import numpy as np
import onnx
import pytest

import netwright as nw
from tests import operator_cases
from tests.exporter.models import batches, error, mlp, normal, with_weights
from tests.graph.models import proto
from tests.operator_cases import run


@pytest.mark.parametrize("part", range(2))
@pytest.mark.soak
def test_onnxs_operator_cases_keep_their_outputs_and_never_grow(part):
    cases = operator_cases.cases()[11 * part :: 23]
    assert (
        sum(operator_cases.check(case, operator_cases.check_lossless_export) for case in cases) > 60
    )


def test_varints_become_raw_bytes_wherever_they_are(tmp_path):
    values = ",".join(["-100"] * 999)
    constant = "Constant<value = int8[1000] {{{}," + values + "}}>()"
    model = proto(
        f"""g (bool flag) => (int8[1000] a, int8[1000] b, int8[1000] c, int8[1000] w)
            <int8[1000] w = {{0,{values}}}> {{
            a = {constant.format(1)}
            b = If(flag) <then_branch = yes () => (int8[1000] t) {{ t = {constant.format(2)} }},
                else_branch = no () => (int8[1000] e) {{ e = {constant.format(3)} }}>
            c = own.Table()
        }}
        <domain: "own", opset_import: ["": 18]> Table () => (t) {{ t = {constant.format(4)} }}""",
        imports=', "own": 1',
    )
    report = nw.export(nw.Net(model), path := tmp_path / "a.onnx")
    assert report.size < 5 * 1000 + 700 < 5 * 10_000 < report.original_size
    for flag in True, False:
        feeds = {"flag": np.array(flag)}
        np.testing.assert_equal(run(onnx.load(path), feeds), run(model, feeds))


def test_dead_equal_and_transposed_weights_are_stored_once(tmp_path):
    table = normal(64, 200)
    weights = {"table": table, "twin": table.copy(), "head": table.T.copy(), "dead": table + 1}
    text = """g (float[N,64] x) => (float[N,200] y) {
        a = MatMul(x, table)  b = MatMul(a, head)  y = MatMul(b, twin)  unused = Neg(dead) }"""
    model = with_weights(text, weights)
    report = nw.export(nw.Net(model), path := tmp_path / "a.onnx", samples=batches(2))
    assert report.size < 1.02 * table.nbytes
    assert report.error == error(model, path, batches(2)) == 0


def test_external_data_comes_into_the_one_file(tmp_path):
    onnx.save(mlp(), tmp_path / "in.onnx", save_as_external_data=True, location="weights")
    (out := tmp_path / "out").mkdir()
    report = nw.export(tmp_path / "in.onnx", out / "a.onnx")
    assert [file.name for file in out.iterdir()] == ["a.onnx"]
    assert report.error is None
    assert error(mlp(), out / "a.onnx", batches(1)) == 0
