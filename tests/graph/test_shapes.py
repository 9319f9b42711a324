"""`set_shape`: each row of a batch gives what the old model gave for it alone."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import netwright as nw
from tests.graph.models import net, outputs, proto, refused
from tests.operator_cases import run

RNG = np.random.default_rng(0)


def model(text, opset=18, **weights):
    """Parse a graph. A list is an int64 constant, and a tuple the shape of a random weight."""
    result = proto(f"g {text}", opset=opset, imports=', "my": 1')
    for name, given in weights.items():
        array = RNG.normal(size=given).astype("f") if isinstance(given, tuple) else given
        result.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return result


def draw(shape):
    return RNG.normal(size=shape).astype("f")


def shape_of(edited, name):
    graph = edited.ir.graph
    (value,) = {v for v in (*graph.inputs, *graph.outputs) if v.name == name}
    return [dim if isinstance(dim, int) else dim.value for dim in value.shape]


ATTENTION = model(
    """(float[1,6,8] x) => (float[1,6,8] y) {
    a = MatMul(x, w) b = Reshape(a, heads) c = Transpose<perm=[0,2,1,3]>(b) q = Reshape(c, merged)
    k = Transpose<perm=[0,2,1]>(q) s = MatMul(q, k) t = Add(s, bias) p = Softmax(t) v = MatMul(p, q)
    d = Reshape(v, apart) e = Transpose<perm=[0,2,1,3]>(d) y = Reshape(e, whole) }""",
    w=(8, 8),
    bias=(2, 1, 1),
    heads=[1, 6, 2, 4],
    merged=[2, 6, 4],
    apart=[1, 2, 6, 4],
    whole=[1, -1, 8],
)
BATCHED = {
    "heads merged with the batch": ATTENTION,
    "a flat view": model("(float[1,4,8] x) => (float[1,32] y) { y = Reshape(x, s) }", s=[1, -1]),
    "Flatten": model("(float[1,4,2] x) => (float[1,8] y) { y = Flatten<axis=0>(x) }"),
    "the batch after the length": model(
        """(float[1,6,8] x) => (float[1,6,8] y) {
        a = Transpose<perm=[1,0,2]>(x) b = Reshape(a, rows) c = Gemm(b, w) d = Reshape(c, heads)
        q = Transpose<perm=[1,0,2]>(d) k = Transpose<perm=[1,2,0]>(d) s = MatMul(q, k)
        v = MatMul(s, q) e = Transpose<perm=[1,0,2]>(v) f = Reshape(e, back)
        y = Transpose<perm=[1,0,2]>(f) }""",
        w=(8, 8),
        rows=[6, 8],
        heads=[6, 2, 4],
        back=[6, 1, 8],
    ),
    "a merge that only a later node decides": model(
        """(float[1,4,4] x) => (float[1,4,4] y) {
        a = Transpose<perm=[1,0,2]>(x) b = Reshape(a, s) c = Transpose(b) d = MatMul(c, w)
        y = Reshape(d, back) }""",
        w=(4, 4),
        s=[4, 4],
        back=[1, 4, 4],
    ),
    "a class token": model(
        """(float[1,3,4] x) => (float[1,5,4] y) {
        a = Expand(token, s) y = Concat<axis=1>(a, token, x) }""",
        token=(1, 1, 4),
        s=[1, 1, 4],
    ),
    "a constant that two shapes share": model(
        """(float[1,6] x) => (float[1,2,3] y) {
        a = Reshape(x, s) b = Reshape(w, s) y = Mul(a, b) }""",
        w=(6,),
        s=[1, 2, 3],
    ),
    "first states": model(
        """(float[1,5,3] x) => (float[1,4] y) {
        a = Transpose<perm=[1,0,2]>(x) all, h = GRU<hidden_size=4>(a, w, r, , , h0)
        y = Squeeze(h, zero) }""",
        w=(1, 12, 3),
        r=(1, 12, 4),
        h0=(1, 1, 4),
        zero=[0],
    ),
    "Resize and Slice": model(
        """(float[1,2,3,3] x) => (float[1,1,6,6] y) {
        a = Resize(x, , , sizes) y = Slice(a, starts, ends) }""",
        sizes=[1, 2, 6, 6],
        starts=[0, 0],
        ends=[1, 1],
    ),
    "folded row numbers": model(
        """(float[1,4] x) => (float[1,4] y) {
        a = GatherND(x, picks) y = ScatterND(x, places, a) }""",
        picks=[[[0, 3], [0, 1]]],
        places=[[[0, 0], [0, 2]]],
    ),
    "both branches": model(
        """(float[1,2,3] x, bool flag) => (float[1,6] y) { y = If(flag) <
        then_branch = a () => (float[1,6] p) { p = Reshape(x, s) },
        else_branch = b () => (float[1,6] q) { n = Neg(x) q = Reshape(n, s) }> }""",
        s=[1, -1],
    ),
    "a loop": model(
        """(float[1,2,3] x) => (float[1,6] y) { y = Loop(trips, , start) <body =
        b (int64 i, bool go, float[1,6] sum) => (bool again, float[1,6] more) {
        again = Identity(go) flat = Reshape(x, s) more = Add(sum, flat) }> }""",
        trips=3,
        start=(1, 6),
        s=[1, 6],
    ),
    "a loop's first state for two rows": model(
        """(float[2,3] x) => (float[2,3] y) { y = Loop(trips, , start) <body =
        b (int64 i, bool go, float[2,3] sum) => (bool again, float[2,3] more) {
        again = Identity(go) more = Add(sum, x) }> }""",
        trips=3,
        start=np.ones((2, 3), "f"),
    ),
    "a function": model(
        """(float[1,2,3] x) => (float[1,6] y) { y = my.Flat(x) }
        <domain: "my", opset_import: ["": 18]> Flat (v) => (w)
        { s = Constant<value_ints=[1,-1]>() w = Reshape(v, s) }"""
    ),
    "a batch of four": model(
        """(float[4,2,3] x) => (float[4,3,3] y) {
        a = Reshape(x, rows) b = MatMul(a, w) c = Reshape(b, back) t = Expand(token, s)
        y = Concat<axis=1>(t, c) }""",
        w=(3, 3),
        token=(1, 1, 3),
        rows=[8, 3],
        back=[4, 2, 3],
        s=[4, 1, 3],
    ),
    "an old opset": model(
        "(float[1,3] x) => (float[1,2,3] y) { a = Reshape(x, s) y = Concat<axis=1>(a, t) }",
        opset=9,
        s=[1, 1, -1],
        t=(1, 1, 3),
    ),
}


@pytest.mark.parametrize("title", BATCHED)
def test_each_row_gives_what_it_gave_alone(title):
    edited = nw.Net(source := BATCHED[title])
    old, result = shape_of(edited, "x"), shape_of(edited, "y")
    edited.set_shape("x", ["N", *old[1:]])
    assert shape_of(edited, "y") == ["N", *result[1:]]
    rows = [draw(old) for _ in range(5)]
    for more in ({"flag": np.array(flag)} for flag in (True, False)) if "branch" in title else [{}]:
        expected = np.concatenate([run(source, {"x": row, **more})["y"] for row in rows])
        for count in 1, len(expected):
            actual = outputs(edited, x=np.concatenate(rows)[:count], **more)["y"]
            assert_allclose(actual, expected[:count], atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[mean] m = ReduceMean(x, zero) y = Sub(x, m)", "node 'mean' would merge the rows"),
        ("[soft] s = Softmax<axis=0>(x) y = Mul(x, s)", "node 'soft' would merge the rows"),
        ("[first] y = Gather(x, zero)", "node 'first' would merge the rows"),
        # Made-up inputs would show nothing wrong with these.
        ("s = Sign(x) a = Abs(s) [top] m = ReduceMax(a) y = Div(x, m)", "node 'top' would merge"),
        ("z = Sub(x, x) [run] c = CumSum(z, zero) y = Add(x, c)", "node 'run' would merge"),
        ('z = Sub(x, x) [all] y = Einsum<equation="ai,bi->bi">(z, x)', "node 'all' would merge"),
        ("z = Sub(x, x) [q] c, s, p = DynamicQuantizeLinear(z) y = Add(x, s)", "'q' may merge"),
        ("[drop] a = Squeeze(x, zero) y = Unsqueeze(a, zero)", "node 'drop' does not run"),
        ("[all] a = Squeeze(x) y = Unsqueeze(a, zero)", "node 'all' drops every axis of size 1"),
        ("[left] y = MatMul(one, x)", "node 'left' does not run"),
    ],
)
def test_a_batch_that_the_net_does_not_keep_apart_is_refused(text, message):
    edited = nw.Net(model(f"(float[1,4] x) => (float[1,4] y) {{ {text} }}", zero=[0], one=(1, 1)))
    with refused(edited, message):
        edited.set_shape("x", ["N", 4])


@pytest.mark.parametrize("shape", [[2, "width"], [2, 5], ["N", 4]])
def test_an_axis_that_a_weight_fixes_is_refused(shape):
    text = "(float[2,4] x) => (float[2,3] y) { [dense] a = MatMul(x, w) [shift] y = Add(a, b) }"
    edited = nw.Net(model(text, w=(4, 3), b=(2, 3)))
    with refused(edited, r"'shift'.*'b' \[2, 3\]" if "N" in shape else r"'dense'.*'w' \[4, 3\]"):
        edited.set_shape("x", shape)


def test_a_length_and_a_batch_are_freed_in_either_order_and_fixed_again():
    x = draw((3, 5, 8))
    a = (x @ nw.Net(ATTENTION).weight("w")).reshape(3, 5, 2, 4).transpose(0, 2, 1, 3)
    scores = np.exp((s := a @ a.swapaxes(2, 3)) - s.max(-1, keepdims=True))
    expected = (scores / scores.sum(-1, keepdims=True) @ a).transpose(0, 2, 1, 3).reshape(3, 5, 8)
    for steps in [[1, "S", 8], ["N", "S", 8]], [[None, None, 8], [3, 5, 8]], [[3, 5, 8]]:
        edited = nw.Net(ATTENTION)
        for shape in steps:
            edited.set_shape("x", shape)
        assert shape_of(edited, "x") == shape
        assert_allclose(outputs(edited, x=x)["y"], expected, atol=1e-4)


def test_the_height_and_width_that_were_merged_come_apart_rightly():
    text = """(float[1,2,4,4] x) => (float[1,2,4,4] y) {
        a = Reshape(x, flat) b = Softmax(a) y = Reshape(b, image) }"""
    edited = nw.Net(model(text, flat=[1, 2, 16], image=[1, 2, 4, 4]))
    edited.set_shape("x", ["N", 2, "H", "W"])
    x = draw((2, 2, 3, 5))
    assert_allclose(
        outputs(edited, x=x)["y"], np.exp(x) / np.exp(x).sum((2, 3), keepdims=True), 1e-5
    )
    assert shape_of(edited, "y") == ["N", 2, "H", "W"]


def test_positions_are_counted_anew():
    text = "(float[1,4,2] x) => (float[1,4,2] y) { [where] p = Gather(table, at) y = Add(x, p) }"
    edited = nw.Net(model(text, table=(6, 2), at=[[0, 1, 2, 3]]))
    edited.set_shape("x", [1, "tokens", 2])
    x = draw((1, 6, 2))
    assert_array_equal(outputs(edited, x=x)["y"], x + edited.weight("table"))


NUMBERS = {"one": [1], "five": [5], "six": [6], "middle": [3], "windows": [2, 3, 2]}
NUMBERS |= {"share": np.float32(1 / 5), "twice": [1, 12, 2]}


@pytest.mark.parametrize(
    ("body", "name", "formula", "expected"),
    [
        (
            "s = ReduceSum(x, one) y = Mul(s, share)",
            "share",
            "1 / (T - 1)",
            lambda x: x.sum(1, keepdims=True) / 9,
        ),
        ("y = Slice(x, one, five, one)", "five", "T - 1", lambda x: x[:, 1:-1]),
        ("y = Slice(x, one, five, one)", "five", "fixed", lambda x: x[:, 1:5]),
        ("y = Gather<axis=1>(x, middle)", "middle", "T // 2", lambda x: x[:, [5]]),
        ("y, at = TopK<axis=1, largest=0>(x, six)", "six", "T", lambda x: np.sort(x, 1)),
        ("y = Reshape(x, windows)", "windows", [2, "T/2", 2], lambda x: x.reshape(2, 5, 2)),
        ("y = Reshape(x, windows)", "windows", "[T//3, 3, 2]", None),
        ("y = Resize(x, , , twice)", "twice", "1, 2 * T, 2", lambda x: x.repeat(2, 1)),
        (
            "t = Transpose<perm=[0,2,1]>(x) [pool] y = MaxPool<kernel_shape=[6], strides=[6]>(t)",
            "pool",
            "fixed",
            lambda x: x[:, :6].max(1)[..., None],
        ),
    ],
)
def test_a_constant_that_may_hold_the_length_is_refused_until_it_is_stated(
    body, name, formula, expected
):
    edited = nw.Net(model(f"(float[1,6,2] x) => (float[A,B,C] y) {{ {body} }}", **NUMBERS))
    with refused(edited, f"constants={{'{name}': 'fixed'}}"):
        edited.set_shape("x", [1, "T", 2])
    edited.set_shape("x", [1, "T", 2], constants={name: formula})
    x = draw((1, 10 if expected else 9, 2))
    assert_allclose(
        outputs(edited, x=x)["y"], expected(x) if expected else x.reshape(3, 3, 2), 1e-6
    )


def test_a_statement_must_fit_its_constant():
    text = "(float[4,2] x) => (float[4,2] y) { [mean] y = Div(x, rows) }"
    edited = nw.Net(model(text, rows=np.float32(4)))
    for constants, message in [
        ({}, r"'rows' \(4.\) in Div node 'mean'"),
        ({"row": "N"}, "Did you mean 'rows'"),
        ({"rows": "N + 1"}, r"is \[5.0\] at the old size"),
        ({"rows": "T"}, r"axes that this call names: \['N'\]"),
        ({"rows": "print(N)"}, "a formula"),
    ]:
        with refused(edited, message):
            edited.set_shape("x", ["N", 2], constants=constants)
    edited.set_shape("x", ["N", 2], constants={"me*": "N"})
    assert_allclose(outputs(edited, x=(x := draw((7, 2))))["y"], x / 7, 1e-6)
    edited.set_shape("N", 3)
    assert (shape_of(edited, "x"), shape_of(edited, "y")) == ([3, 2], [3, 2])


def test_the_last_position_is_picked_from_the_end_or_refused():
    text = """(float[1,3] x) => (float[1] y) {
        a = Gather<axis=1>(x, first) [step] b = Gather<axis=1>(x, last) y = Add(a, b) }"""
    with refused(edited := nw.Net(model(text, first=0, last=2)), r"'last' \(2\) in Gather"):
        edited.set_shape("x", [1, "T"])
    (edited := nw.Net(model(text, first=0, last=-1))).set_shape("x", [1, "T"])
    assert outputs(edited, x=np.float32([[1, 0, 0, 0, 2]]))["y"] == 3


def test_rows_that_mix_only_in_the_branch_not_taken_are_refused():
    text = """(float[1,4] x, float[1] gain) => (float[1,4] y) { loud = Greater(gain, limit)
        y = If(loud) <then_branch = a () => (p) { [peak] m = ReduceMax(x) p = Div(x, m) },
        else_branch = b () => (q) { q = Neg(x) }> }"""
    with refused(edited := nw.Net(model(text, limit=np.float32(1e6))), "'peak' would merge"):
        edited.set_shape("x", ["N", 4])


def test_a_size_at_which_the_net_would_not_load_is_refused():
    """ONNX Runtime infers the shapes of both branches, and this size suits only one."""
    text = """(float[1,T] x, bool short) => (float[1,1] y) { y = If(short) <
        then_branch = a () => (p) { p = ReduceSum(x) },
        else_branch = b () => (q) { n = Shape<start=1>(x) single = Equal(n, one)
            u = Unsqueeze(x, one) flat = If(single) <
            then_branch = c () => (s) { s = Squeeze(u, one) },
            else_branch = d () => (t) { t = Identity(u) }> q = Gemm(flat, w) }> }"""
    edited = nw.Net(model(text, one=[1], w=(1, 1)))
    with refused(edited, "would not afterwards|does not fit"):
        edited.set_shape("x", [1, 4])
    with refused(edited, "would not afterwards|does not fit"):
        edited.replace_input("x", lambda op, x: op.Neg(x), shape=[1, 4])
    front = net("g (float[1,4] a) => (float[1,4] b) { b = Neg(a) }")
    with pytest.raises(nw.NetwrightError, match=r"would not afterwards|does not fit"):
        nw.Net.join(front, edited, connect={"x": "b"})


@pytest.mark.parametrize("place", ["at = ArgMax<axis=1, keepdims=0>(ids)", "at = Identity(back)"])
def test_each_row_picks_its_own_token(place):
    """This is how the older exporter writes `h[arange(batch), at]`, with which CLIP pools."""
    text = f"""(int64[1,4] ids, int64[1] back) => (float[1,2] y) {{
        {place} h = Gather(table, ids) flat = Flatten<axis=2>(h) picked = Gather(flat, at)
        count = Shape(at) sizes = Concat<axis=0>(count, two) y = Reshape(picked, sizes) }}"""
    edited = nw.Net(source := model(text, table=(30, 2), two=[2]))
    edited.set_shape("ids", ["N", 4])
    edited.set_shape("back", ["N"])
    ids, back = RNG.integers(30, size=(5, 4)), -RNG.integers(4, size=5)
    alone = [run(source, {"ids": ids[[n]], "back": back[[n]]})["y"] for n in range(5)]
    assert_array_equal(outputs(edited, ids=ids, back=back)["y"], np.concatenate(alone))


def test_another_input_follows_only_if_it_must():
    edited = net("""g (float[1,2] x, float[1,3] extra, float[1,5] gain) => (float[1,5] y) {
        a = Concat<axis=1>(x, extra) y = Mul(a, gain) }""")
    edited.set_shape("x", ["N", 2])
    assert [shape_of(edited, name) for name in edited.inputs] == [["N", 2], ["N", 3], [1, 5]]
    edited.set_shape("gain", ["N", 5])
    edited.set_shape("extra", [7, 3])
    assert [shape_of(edited, name)[0] for name in (*edited.inputs, "y")] == [7] * 4
    for name, width in ("x", 2), ("extra", 3), ("gain", 5):
        edited.set_shape(name, [2, width])
    feeds = {"x": draw((2, 2)), "extra": draw((2, 3)), "gain": draw((2, 5))}
    expected = np.hstack([feeds["x"], feeds["extra"]]) * feeds["gain"]
    assert_array_equal(outputs(edited, **feeds)["y"], expected)


def test_fixing_declares_the_outputs_and_refuses_what_cannot_run():
    text = "(float[N,1,H,W] x) => (float[N,2,A,B] y) { y = Conv<strides=[2,2]>(x, w) }"
    edited = nw.Net(model(text, w=(2, 1, 3, 3)))
    for shape, message in [([1, 2, 9, 9], "Conv"), ([1, 9], "4 axes"), ("N", "Give sizes")]:
        with refused(edited, message):
            edited.set_shape("x", shape)
    node = edited.producer("y")
    edited.set_shape("x", [4, 1, 9, 7])
    assert shape_of(edited, "y") == [4, 2, 4, 3]
    edited.rename(node, "still ours")
    split = nw.Net(model("(float[N] x) => (float[M,3] y) { y = Reshape(x, s) }", s=[-1, 2]))
    with refused(split, "Reshape"):
        split.set_shape("x", [5])


def test_a_net_that_cannot_be_run_is_not_freed():
    edited = nw.Net(model("(float[1,4] x) => (float[1,4] y) { y = my.Unknown(x) }"))
    with refused(edited, "needs a run of the net"):
        edited.set_shape("x", ["N", 4])
    with refused(edited, "needs a run of the net"):
        edited.replace_input("x", lambda op, x: op.Neg(x), shape=["N", 4])


def test_a_new_input_frees_its_batch_through_the_net():
    def scaled(op, image):
        return op.Div(op.Cast(op.Transpose(image, perm=[0, 2, 1]), to="float32"), 255)

    edited, image = nw.Net(BATCHED["a flat view"]), RNG.integers(256, size=(3, 8, 4), dtype="u1")
    edited.replace_input("x", scaled, name="image", dtype="uint8", shape=[None, 8, 4])
    assert_allclose(
        outputs(edited, image=image)["y"], image.swapaxes(1, 2).reshape(3, 32) / 255, 1e-6
    )
    mixing = net("g (float[1,4] x) => (float[1,4] y) <int64 a = {0}> { [total] y = CumSum(x, a) }")
    with refused(mixing, "'total' would merge"):
        mixing.replace_input("x", lambda op, x: op.Neg(x), name="z", shape=["N", 4])
    assert mixing.consumers("x")[0].name == "total"
    fixed = nw.Net(model("(float[1,4] x) => (float[4] y) { y = Squeeze(x, a) }", a=[0]))
    with refused(fixed, "does not run at another size"):
        fixed.replace_input("x", lambda op, x: op.Neg(x), shape=["N", 4])
