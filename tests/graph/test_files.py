import os
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_array_equal

import netwright as nw
from netwright.errors import FileError, GraphError
from tests.graph.models import FORK, NESTED, X, net, outputs, proto

W = np.arange(4 * 500, dtype=np.float32).reshape(4, 500)


@pytest.fixture
def external(tmp_path):
    model = proto("g (float[N,4] x) => (float[N,500] y) { h = MatMul(x, w) y = Add(h, b) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(W, "w"))
    constant = onnx.helper.make_node(
        "Constant", [], ["b"], value=onnx.numpy_helper.from_array(W[1])
    )
    model.graph.node.insert(0, constant)
    path = tmp_path / "é a" / "model.onnx"
    path.parent.mkdir()
    onnx.save(
        model, path, save_as_external_data=True, location="weights.bin", convert_attribute=True
    )
    return path


def run_file(path):
    return onnxruntime.InferenceSession(path).run(None, {"x": X})[0]


def test_external_data_follows_the_model_to_another_folder(external, tmp_path):
    loaded = nw.Net.load(external)
    assert_array_equal(loaded.run({"x": X})["y"], X @ W + W[1])
    assert_array_equal(outputs(loaded, x=X)["y"], X @ W + W[1])
    for folder in "ab":
        (tmp_path / folder).mkdir()
        loaded.save(tmp_path / folder / "copy.onnx")
    external.with_name("weights.bin").unlink()
    first, second = ({p.name: p.read_bytes() for p in (tmp_path / f).iterdir()} for f in "ab")
    assert first == second
    assert len(first["copy.onnx"]) < 1000
    assert_array_equal(run_file(tmp_path / "a" / "copy.onnx"), X @ W + W[1])


def test_saving_in_place_keeps_other_nets_whole_and_leaves_no_stale_data(external):
    nw.Net.load(external).save(external)
    loaded = nw.Net.load(external)
    part = loaded.cut(outputs=["h"])
    for factor in 2, 3:
        loaded.set_weight("w", factor * W)
        loaded.save(external)
        assert_array_equal(run_file(external), factor * X @ W + W[1])
    assert len(list(external.parent.glob("*.data"))) == 1
    assert_array_equal(part.run({"x": X})["h"], X @ W)


@pytest.mark.parametrize("backup", ["backup.onnx", "model.onnx.bak"])
def test_saving_keeps_the_data_that_a_copy_of_the_old_model_reads(external, backup):
    (loaded := nw.Net.load(external)).save(external)
    copy = shutil.copy(external, external.with_name(backup))
    for factor in 2, 3:
        loaded.set_weight("w", factor * W)
        loaded.save(external)
    assert_array_equal(run_file(copy), X @ W + W[1])
    assert len(list(external.parent.glob("*.data"))) == 2
    away = copy.rename(external.parent.parent / backup)
    loaded.save(external)  # only the data of the model that it replaces is its to delete
    assert_array_equal(run_file(away.rename(copy)), X @ W + W[1])


def test_maps_and_sequences_pass_through_edits_and_files(tmp_path):
    model = proto(
        """g (map(string, float) counts, seq(float[2]) more) => (seq(map(string, float)) named) {
        x = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b"]>(counts)
        rest = ConcatFromSequence<axis = 0, new_axis = 1>(more)
        scores = Add(x, rest)
        named = ai.onnx.ml.ZipMap<classlabels_strings = ["no", "yes"]>(scores) }""",
        imports=', "ai.onnx.ml": 3',
    )
    edited, feeds = nw.Net(model), {"counts": {"b": 2.0}, "more": [X[0, :2]]}
    assert edited.to_proto().graph.input == model.graph.input
    edited.reroute("scores", lambda op, scores: op.Neg(scores))
    edited.reroute("more", lambda op, more: op.SequenceInsert(more, np.float32([1, 1])))
    edited.save(tmp_path / "model.onnx")
    assert onnx.load(tmp_path / "model.onnx").graph.output == model.graph.output
    expected = {"named": [{"no": 2, "yes": -1}, {"no": -1, "yes": -3}]}
    assert nw.Net.load(tmp_path / "model.onnx").run(feeds) == expected
    halves = edited.cut(outputs=["scores"]), edited.cut(["scores"])
    assert nw.Net.join(*halves, connect={"scores": "scores"}).run(feeds) == expected
    with pytest.raises(GraphError, match=r"as sequence\(map\(string, float32.*as map\(string"):
        nw.Net.join(edited, edited, connect={"counts": "named"})


def test_data_that_changes_under_a_net_is_noticed(external):
    loaded = nw.Net.load(external)
    external.with_name("weights.bin").write_bytes(b"other")
    with pytest.raises(GraphError, match="changed after"):
        loaded.weight("w")
    with pytest.raises(GraphError, match="truncated"):
        nw.Net.load(external)
    external.with_name("weights.bin").unlink()
    with pytest.raises(FileError, match="external data that holds weight 'w'"):
        nw.Net.load(external)


@pytest.mark.parametrize("how", ["relative", "absolute", "link"])
def test_data_outside_the_folder_is_never_read(external, tmp_path, how):
    outside = external.with_name("weights.bin").rename(tmp_path / "weights.bin")
    if how == "link":
        external.with_name("weights.bin").symlink_to(outside)
    else:
        model = onnx.load(external, load_external_data=False)
        location = "../weights.bin" if how == "relative" else str(outside)
        model.graph.initializer[0].external_data[0].value = location
        external.write_bytes(model.SerializeToString())
    with pytest.raises(GraphError, match="outside the model's folder"):
        nw.Net.load(external)


def test_a_hub_cache_of_links_opens(external, tmp_path):
    (tmp_path / "snapshot").mkdir()
    for file in external.parent.iterdir():
        os.symlink(file, tmp_path / "snapshot" / file.name)
    assert_array_equal(nw.Net.load(tmp_path / "snapshot" / "model.onnx").weight("w"), W)


def test_a_proto_without_its_folder_is_refused(external):
    with pytest.raises(GraphError, match=r"Net\.load"):
        nw.Net(onnx.load(external, load_external_data=False))


def test_an_unedited_net_keeps_all_that_it_had(tmp_path):
    model = proto(NESTED)
    model.doc_string, model.producer_name, model.graph.node[0].doc_string = "about", "me", "first"
    onnx.helper.set_model_props(model, {"k": "v"})
    values = onnx.numpy_helper.from_array(np.float32([5, 7]), "sparse")
    sparse = onnx.helper.make_sparse_tensor(
        values, onnx.numpy_helper.from_array(np.int64([1, 3])), [4]
    )
    model.graph.sparse_initializer.append(sparse)
    model.graph.node.append(onnx.helper.make_node("Constant", [], ["c"], sparse_value=sparse))
    model.training_info.add().algorithm.name = "train"
    loaded = nw.Net(model)
    assert_array_equal(loaded.weight("sparse"), [0, 5, 0, 7])
    assert loaded.producer("c").name == "Constant_c"
    loaded.save(tmp_path / "model.onnx")
    saved = onnx.load(tmp_path / "model.onnx")
    # Through JSON-like text, where a field that is set to nothing equals one that is unset.
    assert [line for line in str(saved).splitlines() if not line.endswith(' ""')] == [
        line for line in str(model).splitlines() if not line.endswith(' ""')
    ]
    loaded.reroute("h", lambda op, h: op.Add(h, "sparse"))
    assert_array_equal(loaded.run({"x": X, "flag": True})["y"], abs(2 * ([0, 5, 0, 7] - X)))


def test_a_given_proto_is_left_alone():
    model = proto(FORK)
    nw.Net(model).rename("w", "v")
    assert model == proto(FORK)


def test_nodes_out_of_order_are_sorted_and_broken_graphs_refused():
    assert_array_equal(
        outputs(net("g (float[2,4] x) => (float[2,4] y) { y = Neg(a) a = Abs(x) }"), x=X)["y"],
        -abs(X),
    )
    for nodes, message in [
        ("y = Neg(a) a = Abs(y)", "cycle"),
        ("y = Neg(a)", "reads 'a'"),
        ("a = Neg(x)", "returns 'y'"),
        ("y = Neg(x) y = Abs(x)", "redeclared"),
    ]:
        with pytest.raises(GraphError, match=message):
            net(f"g (float[4] x) => (float[4] y) {{ {nodes} }}")


@pytest.mark.parametrize(
    "content", [b"plain text", proto(FORK).SerializeToString()[:-30], b"\x08\x07"]
)
def test_a_file_that_is_no_model_is_named(tmp_path, content):
    (tmp_path / "bad.onnx").write_bytes(content)
    with pytest.raises(GraphError, match=r"bad\.onnx: it is not an ONNX model"):
        nw.Net.load(tmp_path / "bad.onnx")


@pytest.mark.soak
def test_a_model_over_two_gibibytes_is_edited_and_run(tmp_path):
    model = proto("g (int64[1] ids) => (float[1,1024] y) { r = Gather(table, ids) y = Add(r, b) }")
    table = model.graph.initializer.add(
        name="table", dims=[2**19 + 1, 1024], data_type=1, data_location=1
    )
    table.external_data.add(key="location", value="table.bin")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.zeros(1024, "f"), "b"))
    with (tmp_path / "table.bin").open("wb") as file:
        file.seek(2**31)
        np.arange(1024, dtype="f").tofile(file)
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    edited = nw.Net.load(tmp_path / "model.onnx")
    edited.set_weight("b", np.ones(1024, "f"))
    edited.save(tmp_path / "edited.onnx")
    for result in edited, nw.Net.load(tmp_path / "edited.onnx"):
        assert_array_equal(result.run({"ids": [2**19]})["y"][0], np.arange(1, 1025))
