"""Whatever is wrong with an ONNX file, each use of it works or gives a `NetwrightError`."""

import contextlib

import numpy as np
import onnx
import pytest

import netwright as nw
from netwright._onnx import agreement
from netwright.cli import _diff, _nets
from netwright.errors import GraphError, NetwrightError
from tests.graph.models import proto
from tests.graph.mutations import mutated

DENSE = """g (float[1,2,4,4] x, int64[1,3] ids) => (float[1,16] y) <int64[2] s = {1, -1}> {
    [conv] c = Conv<pads=[0,0,0,0], group=1>(x, k) [flat] h = Reshape(c, s)
    two = Constant<value = float {2}>() e = Gather<axis=0>(table, ids) m = my.Mean(e)
    [dense] d = Gemm<transB=1, alpha=1.0>(h, w) z = Mul(m, two) y = Add(d, z) }
<domain: "my", opset_import: ["": 17]> Mean (v) => (w)
    { w = ReduceMean<axes=[1], keepdims=0>(v) }"""
# It has a Scan and no Loop, which a mutation would turn into a valid model that runs for ever.
NESTED = """g (float[1,4] x, bool flag) => (float[1,4] y) { h = Neg(x) y = If(flag) <
    then_branch = yes () => (float[1,4] a) { a = Mul(h, h) },
    else_branch = no () => (float[1,4] b) { b = Scan(x) <num_scan_inputs = 1,
        body = row (float[4] r) => (float[4] out) { out = Abs(r) }> }> }"""


def sources():
    dense, rng = proto(DENSE, opset=17, imports=', "my": 1'), np.random.default_rng(0)
    for name, shape in {"k": (2, 2, 3, 3), "w": (16, 8), "table": (8, 16)}.items():
        dense.graph.initializer.append(onnx.numpy_helper.from_array(rng.random(shape, "f"), name))
    onnx.helper.set_model_props(dense, {"key": "text"})
    return [onnx.shape_inference.infer_shapes(dense), proto(NESTED)]


def uses(path, good, out):
    def load():
        return nw.Net.load(path)

    def free():
        net = load()
        for value in net.ir.graph.inputs[:1]:
            net.set_shape(value.name, ["N", *list(value.shape or [])[1:]])

    yield lambda: _nets.inspect(path, as_json=False)
    yield lambda: _nets.verify(path)
    yield lambda: _diff.diff(good, path, samples=[], as_json=False)
    yield lambda: load().cut(outputs=["h"]).save(out)
    yield lambda: nw.Net.complete(*load().split_init()).save(out)
    yield lambda: load().reroute("h", lambda op, h: op.Cast(h, to="float16"))
    yield lambda: nw.Net.join(load(), load(), connect={"x": "x"})
    yield lambda: load().to_opset(21)
    yield free
    yield lambda: nw.export(path, out, bits=8)


def check(seed, folder):
    source = sources()[seed % 3 == 0]
    onnx.save(source, good := folder / "good.onnx")
    (path := folder / "bad.onnx").write_bytes(mutated(source, seed))
    with contextlib.suppress(NetwrightError):
        nw.Net.load(path)
        for use in uses(path, good, folder / "out.onnx"):
            with contextlib.suppress(NetwrightError):
                use()


@pytest.mark.parametrize("seeds", [range(6), pytest.param(range(6, 2000), marks=pytest.mark.soak)])
def test_mutated_files(seeds, tmp_path, capsys):
    for seed in seeds:
        check(seed, tmp_path)
    assert "\x1b" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda g: g.initializer[1].dims.append(2), r"'k' has 144 bytes.*needs 288"),
        (lambda g: g.initializer[0].int64_data.append(1), "'s' has 3 values"),
        (lambda g: setattr(g.initializer[2], "data_type", 99), "unknown data type 99"),
        (lambda g: setattr(g.node[0].attribute[1], "type", 3), "'group' as STRING, not INT"),
        (lambda g: g.node[1].input.pop(), "'flat' has 1 inputs, but needs 2"),
        (lambda g: g.node[2].ClearField("attribute"), "exactly one value"),
    ],
)
def test_damage_is_named_on_loading(damage, message):
    damage((model := sources()[0]).graph)
    with pytest.raises(GraphError, match=message):
        nw.Net(model)


def test_a_device_configuration_without_a_name_is_refused():
    model = sources()[0]
    model.graph.node[0].device_configurations.add()
    with pytest.raises(GraphError, match="'conv' has a device configuration without a name"):
        nw.Net(model)


def test_a_function_of_another_opset_is_refused_where_it_must_be_inlined():
    model = sources()[0]
    model.functions[0].opset_import[0].version = 16
    with pytest.raises(GraphError, match="function cannot be inlined.*Opset mismatch"):
        nw.Net(model).set_shape("x", ["N", 2, 4, 4])


def test_functions_that_call_themselves_are_refused():
    text = DENSE.replace("ReduceMean<axes=[1], keepdims=0>", "my.Mean")
    with pytest.raises(GraphError, match="'Mean' never returns"):
        nw.Net(proto(text, imports=', "my": 1'))


def test_a_loop_that_does_not_end_on_made_up_inputs_is_stopped(monkeypatch):
    monkeypatch.setattr(agreement, "LOOP_SECONDS", 0.05)
    endless = nw.Net(
        proto("""g (float[1] x) => (float[1] y) <bool go = {1}> { y = Loop("", go, x) <body =
        b (int64 i, bool c, float[1] v) => (bool d, float[1] w)
        { d = Identity(c) w = Neg(v) }> }""")
    )
    with pytest.raises(GraphError, match="did not finish"):
        endless.set_shape("x", ["N"])
