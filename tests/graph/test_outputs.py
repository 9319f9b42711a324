"""No output destroys an input, opens a private file, or leaves a folder half old and half new."""

import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_array_equal

import netwright as nw
from netwright._io.outputs import check_outputs, writing_folder
from netwright.errors import ArgumentError, FileError
from tests.caffe2.nets import FIXTURES
from tests.graph.models import proto

W = np.random.default_rng(0).normal(size=(64, 64)).astype("f")


@pytest.fixture
def model(tmp_path):
    source = proto("g (float[N,64] x) => (float[N,64] y) { y = MatMul(x, w) }")
    source.graph.initializer.append(onnx.numpy_helper.from_array(W, "w"))
    path = tmp_path / "model.onnx"
    onnx.save(source, path, save_as_external_data=True, location="weights.bin")
    return path


@pytest.fixture
def lenet(tmp_path):
    return shutil.copytree(FIXTURES / "lenet", tmp_path / "lenet")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def weight_in(path):
    return onnxruntime.InferenceSession(path).run(None, {"x": np.eye(64, dtype="f")})[0]


def test_an_input_is_recognised_under_any_name(model, tmp_path):
    (tmp_path / "link").symlink_to(model)
    os.link(model, tmp_path / "twin")
    for name in "link", "twin", f"../{tmp_path.name}/model.onnx":
        for inputs in [model], [tmp_path]:
            with pytest.raises(ArgumentError, match="same as the input"):
                check_outputs([tmp_path / name], inputs)
    check_outputs([tmp_path / "new", "s3://bucket/a"], [tmp_path, "s3://bucket/b"])
    with pytest.raises(ArgumentError, match="are one file"):
        check_outputs([tmp_path / "new", tmp_path / "." / "new"], [])


def test_only_the_same_model_may_take_a_models_place(model, tmp_path):
    before, data = contents(tmp_path), tmp_path / "weights.bin"
    for source in model, nw.Net.load(model):
        for target, options in [(model, {"bits": 8}), (model, {"opset": 13}), (data, {})]:
            with pytest.raises(ArgumentError, match="same as the input"):
                nw.export(source, target, **options)
    with pytest.raises(ArgumentError, match="same as the input"):
        nw.Net.load(model).save(data)
    assert contents(tmp_path) == before
    nw.export(model, model)
    assert_array_equal(weight_in(model), W)


def test_commands_keep_every_file_that_they_read(cli, model, lenet, tmp_path):
    np.savez(batch := tmp_path / "batch.npz", x=W)
    before, data = contents(tmp_path), tmp_path / "weights.bin"
    for line in [
        ("join", model, model, "-o", data),
        ("export", model, "--bits", 8, "--samples", batch, "-o", batch),
        ("export", lenet, "--bits", 8, "-o", lenet),
        ("split-init", lenet / "predict_net.pb", "-o", lenet),
        ("complete", lenet / "init_net.pb", lenet / "predict_net.pb", "-o", lenet),
    ]:
        assert "same as the input" in cli(*line, status=1).stderr
    assert contents(tmp_path) == before


def test_what_is_made_from_private_files_is_private(model, lenet, tmp_path):
    for file in contents(tmp_path):
        file.chmod(0o600)
    umask = os.umask(0o022)
    try:
        net = nw.Net.load(model)
        for target in model, tmp_path / "copy.onnx":
            net.save(target)
        nw.export(model, tmp_path / "small.onnx", bits=8)
        nw.caffe2.save(nw.caffe2.load(lenet), tmp_path / "other")
        assert {file.stat().st_mode & 0o777 for file in contents(tmp_path)} == {0o600}
        nw.Net(net.to_proto()).save(tmp_path / "public.onnx")
    finally:
        os.umask(umask)
    assert (tmp_path / "public.onnx").stat().st_mode & 0o777 == 0o644


@pytest.mark.parametrize("folder", [".", "versions"])
@pytest.mark.parametrize("limit", [2**30, 100], ids=["small", "over the limit"])
def test_saved_through_a_link_a_model_loads_by_both_names(model, folder, limit, monkeypatch):
    monkeypatch.setattr("netwright._onnx.storage._INLINE_LIMIT", limit)
    real, link = model.parent / folder / "v1.onnx", model.with_name("latest.onnx")
    real.parent.mkdir(exist_ok=True)
    link.symlink_to(real)
    net = nw.Net.load(model)
    for factor in 2, 3:
        net.set_weight("w", factor * W)
        net.save(link)
        for path in real, link:
            assert_array_equal(weight_in(path), factor * W)
            assert_array_equal(nw.Net.load(path).weight("w"), factor * W)
    assert link.is_symlink()


def test_a_file_that_only_looks_like_our_data_stays(model):
    (other := model.with_name(f"model.onnx.{'0' * 16}.data")).write_text("mine")
    nw.Net.load(model).save(model)
    assert other.read_text() == "mine"


@pytest.mark.parametrize("failing", range(4))
def test_a_folder_is_old_or_new_or_does_not_load(tmp_path, monkeypatch, failing):
    for name in "entry", "weights", "notes":
        (tmp_path / name).write_text("old")
    before, replace, moves = contents(tmp_path), os.replace, []

    def watched(source, destination):
        moves.append(source)
        if len(moves) == failing + 1:
            raise OSError(28, "No space left")
        replace(source, destination)
        if (tmp_path / "entry").exists():  # a kill may come now
            assert (tmp_path / "entry").read_text() == (tmp_path / "weights").read_text()

    def write():
        with writing_folder(tmp_path, is_entry=lambda file: file.name == "entry") as stage:
            for name in "entry", "weights":
                (stage / name).write_text("new")

    monkeypatch.setattr(os, "replace", watched)
    with pytest.raises(FileError, match="No space"):
        write()
    assert contents(tmp_path) == before
    write()
    texts = {file.name: text for file, text in contents(tmp_path).items()}
    assert texts == {"entry": b"new", "weights": b"new", "notes": b"old"}


def test_a_caffe2_half_goes_only_beside_its_other_half(lenet, tmp_path):
    (text := tmp_path / "other.PBTXT").write_text('op { type: "Relu" input: "x" output: "y" }')
    before = contents(lenet)
    for target in lenet, lenet / "predict_net.pb":
        with pytest.raises(ArgumentError, match="other half"):
            nw.caffe2.save(nw.caffe2.load(text), target)
    with pytest.raises(ArgumentError, match="same as the input"):
        nw.caffe2.to_onnx(nw.caffe2.load(lenet)).save(lenet / "init_net.pb")
    assert contents(lenet) == before
    whole, alone = nw.caffe2.load(lenet), nw.caffe2.load(lenet / "predict_net.pb")
    alone.rename(alone.outputs[0], "renamed")
    nw.caffe2.save(alone, lenet)
    assert nw.caffe2.load(lenet).outputs == ["renamed"]
    for _ in range(2):
        for half in whole.split_init():
            nw.caffe2.save(half, tmp_path / "halves")
    assert nw.caffe2.load(tmp_path / "halves").inputs == whole.inputs


def test_a_terminal_that_lacks_a_character_gets_its_code(model):
    line = ["metadata", model, "--set", "labels=\u732b", "-o", model.with_name("\u72ac.onnx")]
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    output = subprocess.check_output([sys.executable, "-m", "netwright", *line], env=environment)
    assert b"\\u732b" in output


@pytest.mark.parametrize(("choice", "expected"), [(None, "1 off"), ("0", "0")])
def test_telemetry_is_off_unless_the_user_chose_otherwise(choice, expected):
    """A stand-in for ONNX Runtime reports what the real one would find, and sends nothing."""
    code = (
        "import os, sys, unittest.mock, netwright\n"
        "print(os.environ['ORT_DISABLE_TELEMETRY'])\n"
        "sys.modules['onnxruntime'] = runtime = unittest.mock.MagicMock()\n"
        "runtime.disable_telemetry_events = lambda: print('off')\n"
        "netwright.Net"
    )
    environment = {k: v for k, v in os.environ.items() if k != "ORT_DISABLE_TELEMETRY"}
    environment |= {"ORT_DISABLE_TELEMETRY": choice} if choice else {}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert output.split() == expected.split()


@pytest.mark.parametrize("kind", [str, Path])
def test_a_url_never_becomes_a_local_path(tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    onnx.save(proto("g (float[2] x) => (float[2] y) { y = Relu(x) }"), "a.onnx")
    for write in nw.Net.load("a.onnx").save, partial(nw.export, "a.onnx"):
        for url in "s3://bucket/b.onnx", "s3://bucket/folder":
            with pytest.raises(ArgumentError, match=f"{url} is a URL"):
                write(kind(url))
    assert os.listdir() == ["a.onnx"]
