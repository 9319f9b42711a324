import json

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

import netwright as nw
from tests.graph.models import FORK, X, outputs, proto

WASTEFUL = """g (float[N,4] x) => (float[N,4] y)
    <float[4] a = {1, 2, 3, 4}, float[4] b = {1, 2, 3, 4},
    float[2] dead = {0, 0}, int8[4] q = {-1, -2, -3, -4}>
    { c = Cast<to=1>(q) y = Sum(x, a, b, c) }"""


@pytest.fixture
def fork(tmp_path):
    onnx.save(proto(FORK), path := tmp_path / "fork.onnx")
    return path


def test_inspect_and_verify(cli, tmp_path):
    onnx.save(proto(WASTEFUL), path := tmp_path / "model.onnx")
    found = json.loads(cli("inspect", path, "--json").stdout)
    assert (found["inputs"], found["opsets"]) == ({"x": "float32 [N, 4]"}, {"ai.onnx": 18})
    assert (found["operators"], found["parameters"]) == ({"Cast": 1, "Sum": 1}, 14)
    names = {kind: row["names"] for kind, row in found["waste"].items()}
    assert names == {"dead": ["dead"], "duplicate": ["b"], "varint": ["q"]}
    assert "duplicate  1 weight" in cli("inspect", path).stdout
    assert "valid" in cli("verify", path).stdout
    onnx.save(proto(WASTEFUL.replace("a, b, c", "a, b, q")), path)
    assert "model.onnx: it is not valid" in cli("verify", path, status=1).stderr


def test_diff_names_the_first_tensor_that_diverges(cli, fork, tmp_path):
    np.savez(batch := tmp_path / "batch.npz", x=X)
    assert "same" in cli("diff", fork, fork, "--samples", batch).stdout
    onnx.save(proto(FORK.replace("Relu", "Abs")), other := tmp_path / "other.onnx")
    text = cli("diff", fork, other, "--samples", batch, status=1).stdout
    assert "node r: Relu(h) -> Abs(h)" in text
    assert "first diverge at tensor 'r'" in text
    onnx.save(proto(FORK.replace("3, 4}", "3, 5}")), other)
    found = json.loads(cli("diff", fork, other, "--json", "--samples", batch, status=1).stdout)
    assert [(d["kind"], d["name"]) for d in found["differences"]] == [("weight", "w")]
    assert found["divergence"]["tensor"] == "h"


def test_the_edit_commands_in_a_row(cli, fork, tmp_path):
    edited, part, halves, whole = (tmp_path / n for n in ("a.onnx", "b.onnx", "two", "c.onnx"))
    chain = ["--op", "Clip(0, max=6.0)", "--op", "Add('w')", "--op", "Neg"]
    done = cli("reroute", fork, "--tensor", "h", *chain, "--consumer", "square", "-o", edited)
    assert "1 consumer" in done.stdout
    cli("cut", edited, "--from", "h", "--to", "s", "-o", part)
    cli("split-init", part, "-o", halves)
    cli("complete", halves / "init_net.onnx", halves / "predict_net.onnx", "-o", whole)
    assert_array_equal(outputs(nw.Net.load(whole), h=X)["s"], (X.clip(0, 6) + np.arange(1, 5)) ** 2)


def test_an_operator_is_never_evaluated_as_code(cli, fork, tmp_path):
    options = ["--tensor", "h", "--op", "Mul(print('hello'))", "-o", tmp_path / "out.onnx"]
    assert "literal arguments" in cli("reroute", fork, *options, status=2).stderr


def test_diff_of_an_export_leads_with_the_outputs_and_shows_where_the_error_grows(cli, tmp_path):
    rng = np.random.default_rng(0)
    model = proto(
        "g (float[N,32] x) => (float[N,32] y) { h = MatMul(x, a) r = Neg(h) y = MatMul(r, b) }"
    )
    for name in "ab":
        weight = rng.normal(size=(32, 32)).astype("f")
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    onnx.save(model, source := tmp_path / "model.onnx")
    nw.export(source, small := tmp_path / "small.onnx", bits=4)
    np.savez(batch := tmp_path / "batch.npz", x=(x := rng.normal(size=(4, 32)).astype("f")))
    exact, rough = (outputs(nw.Net.load(path), x=x)["y"] for path in (source, small))
    error = np.linalg.norm(rough - exact) / np.linalg.norm(exact)
    lines = cli("diff", source, small, "--samples", batch, status=1).stdout.splitlines()
    assert lines[1].split() == ["y", f"{error:.3g}"]
    assert [line.split()[-1] for line in lines if "->" in line and "MatMul" in line] == ["h", "y"]
    assert len(lines) < 16
    found = json.loads(cli("diff", source, small, "--json", status=1).stdout)
    assert (found["inputs"], found["outputs"]["y"]) == ("made up", pytest.approx(error, rel=0.5))


def test_the_commands_for_whole_models_in_a_row(cli, fork, tmp_path):
    a, b, c, d = (tmp_path / f"{name}.onnx" for name in "abcd")
    head = "g (float[1,4] v) => (float[1,2,2] z) <int64[3] s = {1, 2, 2}> { z = Reshape(v, s) }"
    onnx.save(proto(head, opset=11), source := tmp_path / "head.onnx")
    assert "float32 [B, 2, 2]" in cli("set-shape", source, "--shape", "v=B,4", "-o", a).stdout
    assert "--connect" in cli("join", fork, a, "-o", b, status=1).stderr
    cli("join", fork, a, "--connect", "v=h", "-o", b)
    cli("to-opset", b, "--opset", 21, "-o", c)
    cli("metadata", c, "--set", "rule=a=b", "--set", "name=\x1b[31m", "-o", d)
    assert "\x1b" not in cli("metadata", d).stdout
    assert json.loads(cli("metadata", d, "--delete", "name", "-o", a, "--json").stdout) == {
        "rule": "a=b"
    }
    result = nw.Net.load(a)
    assert (result.opset, result.outputs) == (21, ["z", "y"])
    assert_array_equal(outputs(result, x=X)["z"], (X * [1, 2, 3, 4]).reshape(2, 2, 2))
    assert "sizes and names" in cli("set-shape", a, "--shape", "x=1,,4", "-o", b, status=2).stderr


def test_tensors_are_found_and_renamed(cli, tmp_path):
    source = proto(FORK)
    note = source.graph.quantization_annotation.add(tensor_name="h")
    note.quant_parameter_tensor_names.add(key="SCALE_TENSOR", value="w")
    source.training_info.add().update_binding.add(key="w", value="updated")
    onnx.save(source, path := tmp_path / "MODEL.ONNX")
    cli("rename", path, "w=layer.Scale", "r=layer.relu", "x=image", "-o", new := tmp_path / "new")
    result = onnx.load(new)
    assert result.graph.quantization_annotation[0].quant_parameter_tensor_names[0].value == (
        result.training_info[0].update_binding[0].key
    )
    assert result.training_info[0].update_binding[0].key == "layer.Scale"
    assert_array_equal(outputs(nw.Net(result), image=X)["y"], outputs(nw.Net(source), x=X)["y"])
    assert json.loads(cli("inspect", new, "--find", "LAYER.*l", "--json").stdout)["tensors"] == [
        {"name": "layer.Scale", "type": "float32 [4]", "from": "weight"},
        {"name": "layer.relu", "type": "float32 [N, 4]", "from": "Relu node 'relu'"},
    ]
    assert "0 tensors" in cli("inspect", new, "--find", "[x]").stdout


def test_an_axis_is_set_by_name_and_a_constant_stated(cli, tmp_path):
    text = "g (float[1,6] x) => (float[1,6] y) <float n = {6}> { y = Div(x, n) }"
    onnx.save(proto(text), path := tmp_path / "model.onnx")
    free, fixed = tmp_path / "free.onnx", tmp_path / "fixed.onnx"
    assert "'n' (6.)" in cli("set-shape", path, "--shape", "x=N,T", "-o", free, status=1).stderr
    cli("set-shape", path, "--shape", "x=N,T", "--constant", "n=T", "-o", free)
    shown = cli("set-shape", free, "--axis", "N=2", "--shape", "T=4", "-o", fixed).stdout
    assert "output  y  float32 [2, 4]" in shown
    assert_array_equal(outputs(nw.Net.load(fixed), x=X)["y"], X / 4)
