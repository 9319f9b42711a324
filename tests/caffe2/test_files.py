"""Reading and writing, against files that real Caffe2 wrote."""

import shutil

import numpy as np
import onnx
import pytest

import netwright as nw
from netwright.caffe2._schema import NetDef
from netwright.errors import ArgumentError, ConversionError, FileError, GraphError
from tests.caffe2.nets import FIXTURES, MODELS, from_text, netdef, op

HALVES = ("init_net.pb", "predict_net.pb")
LONE_FILES = sorted(str(path.relative_to(FIXTURES)) for path in FIXTURES.glob("*/*.pb"))


def assert_same_files(folder, original):
    for name in HALVES:
        assert netdef(folder / name) == netdef(original / name)
        assert (folder / name).read_bytes() == (original / name).read_bytes()


@pytest.mark.parametrize("model", MODELS)
def test_an_unedited_net_is_written_byte_for_byte(model, tmp_path):
    nw.caffe2.save(nw.caffe2.load(FIXTURES / model), tmp_path / "out")
    assert_same_files(tmp_path / "out", FIXTURES / model)


@pytest.mark.parametrize("suffix", [".pb", ".pbtxt"])
@pytest.mark.parametrize("model", MODELS)
def test_both_nets_come_back_from_one_file(model, suffix, tmp_path):
    nw.caffe2.save(nw.caffe2.load(FIXTURES / model), file := tmp_path / f"whole{suffix}")
    nw.caffe2.save(nw.caffe2.load(file), tmp_path / "out")
    assert_same_files(tmp_path / "out", FIXTURES / model)


@pytest.mark.parametrize("file", LONE_FILES)
def test_a_file_alone_is_written_byte_for_byte(file, tmp_path):
    nw.caffe2.save(nw.caffe2.load(FIXTURES / file), tmp_path / "net.pb")
    assert (tmp_path / "net.pb").read_bytes() == (FIXTURES / file).read_bytes()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_text_is_the_same_net(encoding, newline, tmp_path):
    folder = FIXTURES / "squeezenet_fire"
    text = (folder / "predict_net.pbtxt").read_text()
    (tmp_path / "net.pbtxt").write_text(text, encoding, newline=newline)
    nw.caffe2.save(nw.caffe2.load(tmp_path / "net.pbtxt", folder / "init_net.pb"), tmp_path / "out")
    assert_same_files(tmp_path / "out", folder)


def test_what_is_unknown_survives_an_edit(tmp_path):
    odd = (
        'name: "" engine: "NNPACK" control_input: "c" device_option { device_type: 1 device_id: 3 }'
        'arg { name: "body" n { op { type: "Inner" } } } arg { name: "bytes" s: "\\377\\000" }'
        'arg { name: "t" t { data_type: INT32 int32_data: 4 } } arg { name: "empty" }'
        'arg { name: "nan" f: nan } arg { name: "twice" i: 1 } arg { name: "twice" i: 2 }'
    )
    fields = 'type: "dag" num_workers: 4 arg { name: "a" f: 0.5 } partition_info { name: "p" }'
    text = op("Mystery", "x", "h", odd) + op("Relu", "h", "y") + fields
    nw.caffe2.save(from_text(tmp_path, text), tmp_path / "first.pb")
    before = netdef(tmp_path / "first.pb")
    for message in before, before.op[0], before.op[0].arg[1]:
        message.MergeFromString(b"\xf8\x07\x2a")  # field 127, of no Caffe2 that we know
    (tmp_path / "first.pb").write_bytes(before.SerializeToString())

    net = nw.caffe2.load(tmp_path / "first.pb")
    net.reroute("h", lambda op, h: op.Scale(h, scale=2))
    nw.caffe2.save(net, tmp_path / "second.pb")
    after = netdef(tmp_path / "second.pb")
    assert after.op[0].SerializeToString() == before.op[0].SerializeToString()
    assert (after.op[1].type, after.op[1].arg[0].f) == ("Scale", 2.0)
    del before.op[:], after.op[:]
    assert after.SerializeToString() == before.SerializeToString()
    with pytest.raises(ConversionError, match="fields of a later Caffe2"):
        nw.caffe2.save(net, tmp_path / "net.pbtxt")


def test_uint8_takes_a_byte_an_element(tmp_path):
    net = nw.caffe2.load(FIXTURES / "reroute/before.pb")
    table = np.random.default_rng(0).integers(256, size=(100, 1000), dtype=np.uint8)
    net.add_output("table", lambda op, y: op.Cast(table, to=1))
    nw.caffe2.save(net, tmp_path / "net.pb")
    assert (tmp_path / "net.pb").stat().st_size < 1.01 * table.size
    assert "GivenTensorByteStringToUInt8Fill" in [op.type for op in netdef(tmp_path / "net.pb").op]
    again = nw.caffe2.load(tmp_path / "net.pb")
    np.testing.assert_array_equal(again.weight(again.weights[0]), table)


@pytest.mark.parametrize(
    ("kind", "values", "cause"),
    [
        ("GivenTensorByteStringToUInt8Fill", 'strings: "ab"', r"shape \[3\], but 2 values"),
        ("GivenTensorByteStringToUInt8Fill", 's: "abc"', "but 0 values in `strings`"),
        ("GivenTensorByteStringToUInt8Fill", 'strings: "a" strings: "bc"', "2 strings"),
        ("Int8GivenTensorFill", 's: "abcd"', "but 4 values"),
        ("GivenTensorFill", "floats: 1", "but 1 values"),
        ("GivenTensorInt16Fill", "ints: [1, 2, 70000]", "outside int16"),
    ],
)
def test_a_fill_that_does_not_fit_its_shape_is_refused(kind, values, cause, tmp_path):
    fill = op(kind, "", "w", f'arg {{ name: "shape" ints: 3 }} arg {{ name: "values" {values} }}')
    with pytest.raises(ConversionError, match=f"init_net.pbtxt.*'w'.*{cause}"):
        from_text(tmp_path, op("Add", "x w", "y"), fill)


@pytest.mark.parametrize(
    ("array", "cause"), [(np.int8([1]), "no fill"), (np.float64([0.1]), "float32 precision")]
)
def test_a_weight_that_caffe2_cannot_hold_is_refused(array, cause, tmp_path):
    net = nw.caffe2.load(FIXTURES / "lenet")
    net.add_output("z", lambda op, y: op.Cast(array, to=1))
    with pytest.raises(ConversionError, match=cause):
        nw.caffe2.save(net, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_swapped_and_mismatched_files_are_named():
    init, predict = (FIXTURES / "lenet" / name for name in HALVES)
    with pytest.raises(ConversionError, match="swapped"):
        nw.caffe2.load(init, predict)
    with pytest.raises(ConversionError, match="both are init nets"):
        nw.caffe2.load(init, init)
    with pytest.raises(ConversionError, match="belongs to another net"):
        nw.caffe2.load(predict, FIXTURES / "style_transfer/init_net.pb")


def test_a_truncated_init_net_is_refused_wherever_it_ends(tmp_path):
    folder = shutil.copytree(FIXTURES / "lenet", tmp_path / "net")
    data, whole = (folder / "init_net.pb").read_bytes(), netdef(folder / "init_net.pb")
    weights = [n for n, op in enumerate(whole.op) if op.output[0] != "data"]
    between_operators = [NetDef(op=whole.op[:n]).ByteSize() for n in weights if n]
    for end in *between_operators, *range(1, len(data), 997):
        (folder / "init_net.pb").write_bytes(data[:end])
        with pytest.raises(ConversionError, match="cut short"):
            nw.caffe2.load(folder)


def test_a_predict_net_that_lost_its_last_operators_is_refused(tmp_path):
    (tmp_path / "net.pb").write_bytes((FIXTURES / "lenet/predict_net.pb").read_bytes()[:300])
    with pytest.raises(ConversionError, match="cut short"):
        nw.caffe2.load(tmp_path / "net.pb")


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.pb", onnx.ModelProto(ir_version=9).SerializeToString(), "ONNX"),
        ("a.pb", b"\n\x0b\n\x01x\x12\x06Const1", "another kind"),  # a TensorFlow graph
        ("a.pb", b"<!DOCTYPE html><html>Not found</html>", "not a Caffe2 net"),
        ("a.pb", b"", "empty"),
        ("a.pb", b'name: "net"\nop { type: "Relu" }\n', "name it .pbtxt"),
        ("a.pbtxt", 'name: "net"'.encode("utf-16"), "not UTF-8"),
        ("a.prototxt", b'name: "net"\nlayer { type: "ReLU" }', "2:1.*original Caffe"),
    ],
)
def test_a_foreign_file_is_named(name, data, cause, tmp_path):
    (tmp_path / name).write_bytes(data)
    with pytest.raises((ConversionError, FileError), match=f"{name}.*{cause}"):
        nw.caffe2.load(tmp_path / name)


@pytest.mark.parametrize("count", [60, pytest.param(1000, marks=pytest.mark.soak)])
def test_damaged_bytes_load_or_are_refused(count, tmp_path):
    rng, refused = np.random.default_rng(0), 0
    data = (FIXTURES / "shape_ops/predict_net.pb").read_bytes()
    for _ in range(count):
        damaged = bytearray(data)
        damaged[rng.integers(len(data))] = rng.integers(256)
        (tmp_path / "net.pb").write_bytes(damaged)
        try:
            net = nw.caffe2.load(tmp_path / "net.pb", FIXTURES / "shape_ops/init_net.pb")
            nw.caffe2.save(net, tmp_path / "out")
            nw.caffe2.to_onnx(net, sample=dict(np.load(FIXTURES / "shape_ops/inputs.npz")))
        except nw.NetwrightError:
            refused += 1
    assert refused > count / 3


def test_the_wrong_kind_of_net_names_the_function_to_use(tmp_path):
    net = nw.caffe2.load(FIXTURES / "lenet")
    with pytest.raises(GraphError, match=r"nw\.caffe2\.save"):
        net.save(tmp_path / "net.onnx")
    with pytest.raises(GraphError, match="to_onnx"):
        net.run({})
    with pytest.raises(ArgumentError, match=r"Net\.save"):
        nw.caffe2.save(nw.caffe2.to_onnx(net), tmp_path)
    with pytest.raises(GraphError, match=r"nw\.caffe2\.load"):
        nw.Net.load(FIXTURES / "lenet/predict_net.pb")


def test_an_unedited_text_net_keeps_its_bytes(tmp_path):
    text = "\ufeff# by hand\r\n" + op(
        "LeakyRelu", "x", "y", 'arg { name: "alpha" f: 0.100000001490116 }'
    )
    (source := tmp_path / "net.pbtxt").write_bytes(text.encode())
    nw.caffe2.save(net := nw.caffe2.load(source), copy := tmp_path / "copy.pbtxt")
    assert copy.read_bytes() == source.read_bytes()
    net.rename("y", "z")
    nw.caffe2.save(net, copy)
    assert nw.caffe2.load(copy).outputs == ["z"]
