import numpy as np
import onnx
import onnx_ir as ir
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import netwright as nw
from netwright.errors import ArgumentError, GraphError
from tests.graph.models import FORK, NESTED, X, net, outputs, proto, refused

H = X * [1, 2, 3, 4]


def test_reroute_covers_every_consumer_and_the_output():
    fork = net(FORK)
    assert fork.reroute("h", lambda op, h: op.Clip(h, 0.0, 6.0)) == 3
    result, clipped = outputs(fork, x=X), H.clip(0, 6)
    assert list(result) == ["y", "h"]
    assert_array_equal(result["h"], clipped)
    assert_array_equal(result["y"], clipped**2 + clipped)


def test_reroute_of_chosen_consumers_through_a_chain():
    fork = net(FORK)
    assert fork.reroute("h", lambda op, h: op.Add(op.Neg(h), 1), consumers="square") == 1
    result = outputs(fork, x=X)
    assert_array_equal(result["h"], H)
    assert_array_equal(result["y"], (1 - H) ** 2 + H.clip(0))


@pytest.mark.parametrize("ir_version", [3, 9])
@pytest.mark.parametrize("tensor", ["x", "w"])
def test_reroute_of_an_input_or_a_weight(tensor, ir_version):
    text = FORK.replace("x) =>", "x, float[4] w) =>") if ir_version == 3 else FORK
    fork = net(text, opset=8, ir_version=ir_version)
    fork.reroute(tensor, lambda op, value: op.Mul(value, 3))
    assert fork.inputs == ["x"]
    assert_array_equal(outputs(fork, x=X)["h"], 3 * H)


def test_reroute_reaches_into_bodies():
    nested = net(NESTED)
    assert [node.name for node in nested.consumers("h")] in (
        ["doubled", "grow"],
        ["grow", "doubled"],
    )
    assert nested.reroute("h", lambda op, h: op.Mul(h, 10)) == 2
    assert_array_equal(outputs(nested, x=X, flag=True)["y"], abs(20 * X))
    assert_array_equal(outputs(nested, x=X, flag=False)["y"], abs(29 * X))
    assert nested.reroute("x", lambda op, x: op.Neg(x), consumers=["choose"]) == 1
    assert nested.reroute("more", lambda op, more: op.Add(more, "two")) == 1
    assert_array_equal(outputs(nested, x=X, flag=False)["y"], abs(6 - 31 * X))


def test_reroute_in_a_scan_body():
    scan = net("""g (float[2,4] x, float[4] k) => (float[2,4] y) {
        y = Scan(x) <num_scan_inputs = 1, body = b (float[4] row) => (float[4] out) {
            out = Add(row, k)
        }>
    }""")
    scan.reroute("k", lambda op, k: op.Neg(k))
    scan.reroute("row", lambda op, row: op.Relu(row))
    assert_array_equal(outputs(scan, x=X, k=X[0])["y"], X.clip(0) - X[0])


def test_a_new_name_never_clashes_with_one_in_a_body():
    nested = net(NESTED.replace("sum", "h_Relu"))
    nested.reroute("h", lambda op, h: op.Relu(h))
    assert_array_equal(outputs(nested, x=X, flag=False)["y"], abs(X + 3 * (-X).clip(0)))


def test_a_later_tensor_is_moved_up_unless_that_is_a_cycle():
    fork = net(FORK)
    with refused(fork, "cycle"):
        fork.reroute("h", lambda op, h: op.Add(h, "r"))
    with refused(fork, "does not fit"):  # after the nodes were sorted
        fork.reroute("h", lambda op, h: op.Cast(op.Add(h, "r"), to="int32"), consumers=["square"])
    fork.reroute("h", lambda op, h: op.Add(h, "r"), consumers=["square"])
    assert_array_equal(outputs(fork, x=X)["y"], (H + H.clip(0)) ** 2 + H.clip(0))


@pytest.mark.parametrize(
    ("tensor", "build", "message"),
    [
        ("hh", lambda op, h: op.Relu(h), "Did you mean 'h'"),
        ("scale", lambda op, h: op.Relu(h), r"a node, which writes \['h'\]"),
        ("h", lambda op, h: op.Rellu(h), "Did you mean 'Relu'"),
        ("h", lambda op, h: op.Gelu(h), "needs opset 20"),
        ("h", lambda op, h: op.Add(h, np.int64(1)), r"Add\(float32 \[N, 4\], int64 \[\]\)"),
        ("h", lambda op, h: op.Add(h, [1, 2, 3]), "Incompatible dimensions"),
        ("h", lambda op, h: op.Add(h), "input size 1"),
        ("h", lambda op, h: op.Relu(h, alpha=1), "no argument 'alpha'"),
        ("h", lambda op, h: op.Softmax(h, axis=0.5), "must be int"),
        ("h", lambda op, h: op.Mul(op.Cast(h, to="int8"), 0.5), "int8 cannot hold"),
        ("h", lambda op, h: op.Mul(op.Cast(h, to="float16"), 1e9), "float16 cannot hold"),
        ("s", lambda op, s: op.Cast(s, to=np.float64), "node name: add"),
        ("s", lambda op, s: op.Concat(s, s, axis=1), r"would be float32 \[N, 8\]"),
        ("h", lambda op, h: h, "the tensor itself"),
        ("h", lambda op, h: op.Relu(h) and None, "returned NoneType"),
    ],
)
def test_a_refused_reroute_changes_nothing(tensor, build, message):
    fork = net(FORK)
    with refused(fork, message):
        fork.reroute(tensor, build)
    assert [node.name for node in fork.consumers("h")] == ["square", "relu"]


def test_rerouting_nothing_is_refused():
    fork = net(FORK)
    with refused(fork, "nothing would read"):
        fork.reroute("h", lambda op, h: op.Relu(h), consumers=[])
    with refused(fork, "'add' does not read it"):
        fork.reroute("h", lambda op, h: op.Relu(h), consumers=["add"])
    with refused(fork, "another net"):
        fork.reroute("h", lambda op, h: op.Relu(h), consumers=net(FORK).consumers("h"))


def test_an_error_in_the_function_leaves_no_trace():
    fork = net(FORK)
    with pytest.raises(ZeroDivisionError):
        fork.reroute("h", lambda op, h: op.Mul(op.Relu(h), 1 / 0))
    assert len(fork.ir.graph.node("scale").outputs[0].uses()) == 3


def test_a_tensor_of_a_body_is_not_visible_outside():
    nested = net(NESTED)
    with refused(nested, "only inside node 'repeat'"):
        nested.reroute("h", lambda op, h: op.Add(h, "sum"))
    with refused(nested, "only inside"):
        nested.expose("more")


def test_declared_types_follow_a_change():
    chain = nw.Net(
        onnx.shape_inference.infer_shapes(
            proto("g (float[N,4] x) => (float[N,4] y) { a = Relu(x) b = Neg(a) y = Abs(b) }")
        )
    )
    chain.reroute("a", lambda op, a: op.Cast(op.ReduceSum(a, axes=[1]), to="float64"))
    assert_array_equal(outputs(chain, x=X)["y"], [[8.5], [8]])
    assert (chain.ir.graph.outputs[0].dtype, chain.ir.graph.outputs[0].shape) == (
        ir.DataType.DOUBLE,
        ["N", 1],
    )


def test_declared_shapes_follow_the_contents_of_a_shape():
    flat = net("g (float[2,4] x) => (float[4,2] y) <int64[2] to = {4, 2}> { y = Reshape(x, to) }")
    flat.set_weight("to", np.array([1, 8]))
    assert flat.ir.graph.outputs[0].shape == [1, 8]
    flat.reroute("to", lambda op, to: op.Gather(to, [1, 0]))
    assert outputs(flat, x=X)["y"].shape == (8, 1)
    assert flat.ir.graph.outputs[0].shape != [1, 8]


def test_a_convolution_must_get_its_channels():
    conv = net(
        "g (float[1,2,3,3] x) => (float[1,1,3,3] y) <float[1,2,1,1] w = {1, 2}> { y = Conv(x, w) }"
    )
    with refused(conv, "channels"):
        conv.reroute("x", lambda op, x: op.Concat(x, x, axis=1))


def test_onnx_runtime_checks_types_around_its_own_operators():
    text = "g (float[N,4] x) => (float[N,4] y) { a = com.microsoft.Gelu(x) b = Neg(a) y = Abs(b) }"
    fused = net(text, imports=', "com.microsoft": 1')
    with refused(fused, "does not fit"):
        fused.reroute("x", lambda op, x: op.Cast(x, to="int32"))
    fused.expose("a")
    assert outputs(fused, x=X)["a"].shape == X.shape


def test_add_output_expose_and_rename():
    fork = net(FORK)
    fork.add_output("total", lambda op, s, r: op.ReduceSum(op.Sub(s, r), axes=[1]), ["s", "r"])
    fork.add_output("same", lambda op, x: x, inputs="x")
    fork.add_output("top", lambda op, y: op.TopK(y, [1], _outputs=2)[1], inputs=["y"])
    fork.expose("r")
    fork.rename("x", "pixels")
    fork.rename("y", "score")
    fork.rename("relu", "gate")
    result = outputs(fork, pixels=X)
    assert list(result) == ["score", "h", "total", "same", "top", "r"]
    assert_array_equal(result["total"][:, 0], (H**2 - H.clip(0)).sum(1))
    assert_array_equal(result["top"][:, 0], result["score"].argmax(1))
    assert fork.producer("r").name == "gate"
    with refused(fork, "named 's' already"):
        fork.rename("r", "s")
    with refused(fork, "named 'w' already"):
        fork.add_output("w", lambda op, r: op.Neg(r), ["r"])


@pytest.mark.parametrize("name", ["image", None])
def test_replace_input(name):
    fork = net(FORK)

    def scaled(op, image):
        return op.Div(op.Cast(op.Transpose(image), to="float32"), 255)

    with refused(fork, r"gives uint8 \[N, 4\], but the net reads float32"):
        fork.replace_input("x", lambda op, image: op.Identity(image), name=name, dtype="uint8")
    with refused(fork, r"gives float32 \[B, 5\]"):
        fork.replace_input("x", scaled, name=name, dtype="uint8", shape=[5, "B"])
    with refused(fork, "not an input"):
        fork.replace_input("h", scaled)
    fork.replace_input("x", scaled, name=name, dtype="uint8", shape=[4, "B"])
    image = np.arange(12, dtype=np.uint8).reshape(4, 3)
    assert fork.inputs == [name or "x"]
    assert_allclose(outputs(fork, **{name or "x": image})["h"], image.T / 255 * [1, 2, 3, 4], 1e-6)
    assert fork.ir.graph.outputs[0].shape == ["B", 4]


def test_remove():
    fork = net(FORK)
    fork.remove("scale")  # its output is one of the net's, and its input is fed
    assert not fork.weights
    fork.remove(fork.producer("y"))
    result = outputs(fork, x=X)
    assert_array_equal(result["y"], X**2)
    assert_array_equal(result["h"], X)
    fork.remove("relu")
    assert [node.op_type for node in fork.ir.graph] == ["Identity", "Mul"]
    with refused(fork, "a name of its own"):
        fork.remove(fork.producer("h"))


def test_remove_in_a_body_and_what_cannot_be_removed():
    nested = net(NESTED)
    nested.remove("doubled")
    assert_array_equal(outputs(nested, x=X, flag=True)["y"], abs(X))
    split = net(
        "g (float[N,4] x) => (float[N,2] y) { [s] a, b = Split<axis=1, num_outputs=2>(x) "
        "[c] c = Cast<to=1>(b) y = Add(a, c) }"
    )
    with refused(split, r"\['b'\] are in use"):
        split.remove("s")
    cast = net("g (int64[4] x) => (float[4] y) { [c] c = Cast<to=1>(x) y = Sqrt(c) }")
    with refused(cast, "does not fit"):
        cast.remove("c")


def test_replace_keeps_names_and_drops_the_weights_that_only_the_node_read():
    fork = net(FORK)
    fork.replace("scale", lambda op, x, w: op.Add(x, 1))  # its output is one of the net's
    fork.replace(fork.producer("r"), lambda op, h: op.Neg(op.Abs(h)))
    fork.replace("square", lambda op, h, again: h)
    assert "w" not in fork.weights
    assert fork.producer("r").op_type == "Neg"
    result = outputs(fork, x=X)
    assert_array_equal(result["h"], X + 1)
    assert_array_equal(result["y"], X + 1 - abs(X + 1))
    nested = net(NESTED)
    nested.replace("grow", lambda op, total, h: op.Sub(total, h))
    assert_array_equal(outputs(nested, x=X, flag=False)["y"], abs(4 * X))
    nested.replace("choose", lambda op, flag: op.Where(flag, "x", 0))
    assert_array_equal(outputs(nested, x=X, flag=True)["y"], abs(X))


def test_replace_a_node_with_several_outputs_or_absent_inputs():
    split = net("""g (float[N,4] x) => (float[N,2] y, float[N,2] b) <float top = {1}> {
        [clip] c = Clip(x, , top) [s] a, b = Split<axis=1, num_outputs=2>(c) y = Add(a, b) }""")
    for build, message in [
        (lambda op, c: op.Slice(c, [0], [2], [1]), r"nothing for \['b'\]"),
        (lambda op, c: (c, c, c), "returned 3 tensors"),
        (lambda op, c: (op.Neg("a"), "b"), "own output"),
        (lambda op, c: (op.Neg("y"), op.Abs("y")), "cycle"),
        (lambda op, c: (op.Cast(c, to="int32"), c), "does not fit"),
        (lambda op: "x", r"reads \['c'\]"),
    ]:
        with refused(split, message):
            split.replace("s", build)
    split.replace("clip", lambda op, x, low, top: op.Clip(x, top, low))
    split.replace("s", lambda op, c: [op.Cast(op.Slice(c, [2], [4], [1]), to="float64")] * 2)
    result = outputs(split, x=X)
    assert (result["b"].dtype, result["y"].tolist()) == (np.float64, [[2, 16], [10, 2]])


def test_metadata_survives_edits_and_takes_only_strings(tmp_path):
    fork = net(FORK)
    view = fork.metadata
    fork.metadata = {"labels": "cat,dog", "gone": ""}
    del view["gone"]
    for key, text in ("count", 3), (3, "x"), ("bytes", "\udc80"):
        with refused(fork, "cannot set metadata"):
            fork.metadata[key] = text
    fork.set_shape("x", [2, 4])
    fork.to_opset(19)
    view["note"] = "é\n"
    part = nw.Net.complete(*fork.cut(outputs=["s"]).split_init())
    nw.export(part, tmp_path / "small.onnx")
    stored = {item.key: item.value for item in onnx.load(tmp_path / "small.onnx").metadata_props}
    assert stored.items() >= {"labels": "cat,dog", "note": "é\n"}.items()
    part.metadata.clear()
    assert len(fork.metadata) == 2


def test_weights_are_read_and_replaced():
    fork = net(FORK)
    assert_array_equal(fork.run({"x": X})["h"], H)
    fork.weight("w")[:] = 0  # a copy
    with refused(fork, "astype"):
        fork.set_weight("w", np.ones(4))
    with refused(fork, "does not fit"):
        fork.set_weight("w", np.ones(3, np.float32))
    fork.set_weight("w", fork.weight("w")[None] * 2)
    assert_array_equal(fork.run({"x": X})["h"], 2 * H)
    assert_array_equal(outputs(fork, x=X)["h"], 2 * H)
    with pytest.raises(GraphError, match="computed by node 'scale'"):
        fork.weight("h")
    constant = net(
        "g (float[N,4] x) => (float[N,4] y) { c = Constant<value_float=2.0>() y = Mul(x, c) }"
    )
    constant.set_weight("c", constant.weight("c") + 1)
    assert_array_equal(outputs(constant, x=X)["y"], 3 * X)


def test_changes_through_ir_are_seen():
    fork = net(FORK)
    node = fork.producer("y")
    fork.run({"x": X})
    node.op_type = "Sub"
    assert_array_equal(fork.run({"x": X})["y"], H**2 - H.clip(0))
    fork.ir.graph.node("relu").outputs[0].name = "gated"
    assert fork.producer("gated").name == "relu"


def test_a_cycle_made_through_ir_is_not_saved(tmp_path):
    fork = net(FORK)
    fork.producer("h").replace_input_with(0, fork.producer("y").outputs[0])
    with pytest.raises(GraphError, match="cycle"):
        fork.save(tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"xx": X}, "Did you mean 'x'"),
        ({}, "'x' must be given"),
        ({"x": [[1, 2, 3, 4], [5]]}, "'x' is no array of float32"),
        ({"x": X.astype(float)}, "is float64"),
        ({"x": X.T}, r"shape \[4, 2\].*'x' float32 \[N, 4\]"),
    ],
)
def test_wrong_feeds_are_explained(feeds, message):
    with pytest.raises(ArgumentError, match=message):
        net(FORK).run(feeds)


def test_a_long_chain_needs_no_recursion():
    nodes = " ".join(f"t{n + 1} = Neg(t{n})" for n in range(3000))
    chain = net(f"g (float[4] t0) => (float[4] t3000) {{ {nodes} }}")
    tensor = "t1500"
    for _ in range(300):
        (consumer,) = chain.consumers(tensor)
        chain.reroute(tensor, lambda op, t: op.Add(t, 1))
        tensor = consumer.inputs[0].name
    part = nw.Net.complete(*chain.cut(["t10"]).split_init())
    assert_array_equal(outputs(part, t10=X[0])["t3000"], X[0] + 300)
