"""Weights out of every kind of run, and parts of tensors that lie in pieces."""

import os
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

import netwright as nw
from netwright.archive._internal import Piece, Sharded, Snapshot
from netwright.errors import ArchiveError, ArgumentError, CheckpointError, FileError
from netwright.store._internal import Archive, Directory
from tests.compare import assert_same
from tests.exporter.models import mlp
from tests.store.runs import command, running

GOLDEN = Path(__file__).parent.parent / "golden"


def model_at(step):
    torch.manual_seed(step)
    layers = torch.nn.Embedding(300, 8), torch.nn.BatchNorm1d(8).bfloat16(), torch.nn.Linear(8, 300)
    model = torch.nn.Sequential(*layers)
    model[2].weight = model[0].weight
    model[1].weight.data.normal_()
    model[1].num_batches_tracked += step
    model.register_buffer("turned", torch.rand(3, 5).T)
    model.register_buffer("mask", torch.eye(2).log())
    model.register_buffer("frozen", torch.ones(50_000))
    return model


def save_as(kind, save, step):
    weights, facts = model_at(step).state_dict(), {"metrics": {"loss": 1 / step}}
    if kind == "lightning":
        state = {"state_dict": weights, "global_step": step, "pytorch-lightning_version": "2.6"}
        save(step, state, name=f"epoch={20 - step}.ckpt", **facts)
        return save(step, state, name="last.ckpt", **facts)
    if kind == "trainer":
        beside = {"0.weight": weights["0.weight"], "mask": weights["mask"]}
        files = {"model.safetensors": safetensors.torch.save(beside), "config.json": b"{}"}
        for key, tensor in beside.items():
            piece = Piece("model.safetensors", key, [0, 0], [*tensor.shape])
            weights[key] = Sharded("float32", [*tensor.shape], [piece])
        facts["files"] = files
    return save(step, {"model": weights, "optimizer": {"state": {0: torch.ones(step)}}}, **facts)


def write_run(folder, kind, incremental=False):
    place = folder / "lightning_logs/version_1/checkpoints" if kind == "lightning" else folder
    with running(place, kind, keep=None, incremental=incremental) as save:
        return [save_as(kind, save, step) for step in (8, 9, 10, 11)]


@pytest.mark.parametrize("incremental", [False, True])
@pytest.mark.parametrize("kind", ["steps", "trainer", "lightning"])
def test_every_command_opens_every_kind_of_run(tmp_path, kind, incremental):
    run, out = tmp_path / "run", tmp_path / "model.safetensors"
    paths = write_run(run, kind, incremental)
    listed = {own.step: own.metrics["loss"] for own in nw.checkpoints(run)}
    assert [*listed.items()] == [(step, 1 / step) for step in (8, 9, 10, 11)]
    assert command("inspect", run, "--json")["restart"] == os.path.basename(paths[-1])
    assert "whole" in command("verify", run)
    found = command("inspect", run, "--find", "1.RUNNING*", "--json")["items"]
    assert [item["shape"] for item in found] == [[8], [8]]
    newest = dict(model_at(11).state_dict())
    for key, tensor in nw.load(run, key="model").items():
        assert torch.equal(tensor, newest[key])

    command("convert", run, "--key", "model", "-o", out)
    torch.testing.assert_close(safetensors.torch.load_file(out), newest, rtol=0, atol=0)
    assert "equal" in command("diff", run, out, "--key", "model")

    assert "9, 10, 11" in command("average", run, "--last", 3, "--key", "model", "-o", out)
    states = [model_at(step).state_dict() for step in (9, 10, 11)]
    mean = {
        key: (sum(state[key].double() for state in states) / 3).to(own.dtype)
        for key, own in newest.items()
        if own.is_floating_point()
    }
    torch.testing.assert_close(safetensors.torch.load_file(out), newest | mean, rtol=0, atol=0)
    model_at(0).load_state_dict(safetensors.torch.load_file(out))
    assert "1.weight" in command("diff", run, out, "--key", "model", status=1)


def test_convert_takes_any_key_of_any_file(tmp_path):
    state = {
        "model": model_at(1).state_dict(),
        "more": {"state": {0: torch.eye(2, 3).T}, "lr": 0.1},
    }
    torch.save(state, tmp_path / "all.pt")
    command("convert", tmp_path / "all.pt", "-o", tmp_path / "all.safetensors")
    for source, output in ("all.pt", "a.SAFETENSORS"), ("all.safetensors", "b.pt"):
        command("convert", tmp_path / source, "--key", "more", "-o", tmp_path / output)
    assert_same(nw.load(tmp_path / "a.SAFETENSORS"), state["more"])
    assert_same(torch.load(tmp_path / "b.pt"), state["more"])
    assert (tmp_path / "a.SAFETENSORS").stat().st_size < 1000


def test_keys_that_are_no_text_and_arrays_of_records_are_not_lost(tmp_path):
    run, out = tmp_path / "run", tmp_path / "out.safetensors"
    odd = {"w": torch.ones(2), (1, 2): torch.ones(3), "table": np.ones(2, [("a", "f4")])}
    with running(run) as save:
        for step in 1, 2, 3:
            save(step, {"model": {7: torch.tensor(step / 2)}, "odd": odd})
    command("convert", run, "--key", "odd", "-o", out)
    assert_same(nw.load(out), odd)
    command("average", run, "-o", out)
    assert nw.load(out) == {7: 1}
    with pytest.raises(ArgumentError, match="no flat dict"):
        command("average", run, "--key", "odd", "-o", out)


def test_average_refuses_what_has_no_mean_and_destroys_nothing(tmp_path):
    paths = write_run(run := tmp_path / "run", "steps")
    out = tmp_path / "out.safetensors"
    for words, cause in [
        (["--last", 5, "-o", out], "4 checkpoints, fewer than the 5"),
        (["--key", "optimizer", "-o", out], "no flat dict"),
        (["-o", paths[0]], "same as the input"),
        (["-o", tmp_path / "out.pt"], "End its name"),
    ]:
        with pytest.raises(ArgumentError, match=cause):
            command("average", run, *words)
    with running(run) as save:
        save(12, {"model": model_at(1).double().state_dict()})
        with pytest.raises(CheckpointError, match=r"float32 \[5, 3\] in .*, but float64"):
            command("average", run, "-o", out)
        save(13, {"model": model_at(1).state_dict()}, non_finite="mask")
        with pytest.raises(CheckpointError, match="not finite"):
            command("average", run, "-o", out)
    assert not out.exists()


def test_average_holds_one_tensor_at_a_time_and_keeps_a_run_private(tmp_path):
    with running(run := tmp_path / "run") as save:
        for step in range(3):
            os.chmod(save(step, {"model": {str(n): np.ones(50_000) for n in range(30)}}), 0o600)
    command("average", run, "-o", out := tmp_path / "out.safetensors")
    tracemalloc.start()
    command("average", run, "-o", out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < out.stat().st_size / 3
    assert out.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("file", ["model.safetensors", "config.json", "resume.safetensors"])
@pytest.mark.parametrize("harm", ["flipped", "missing"])
def test_damage_to_any_file_of_a_trainers_folder_is_noticed(tmp_path, file, harm):
    path = Path(write_run(tmp_path, "trainer")[-1], file)
    data = path.read_bytes()
    path.unlink()
    if harm == "flipped":
        path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    assert command("inspect", tmp_path, "--json")["restart"] == "checkpoint-10"
    with pytest.raises(ArchiveError, match=file):
        command("verify", path.parent)
    if file == "model.safetensors":
        with pytest.warns(UserWarning, match="model.safetensors.*Reading checkpoint-10"):
            assert torch.equal(nw.load(tmp_path)["model"]["0.weight"], model_at(10)[0].weight)


def test_a_trainers_folder_survives_a_kill_while_it_is_written_again(tmp_path):
    write_run(tmp_path, "trainer")
    Directory(str(tmp_path), "trainer").clear("checkpoint-11")
    (tmp_path / "checkpoint-11").mkdir()
    (tmp_path / "checkpoint-12").mkdir()
    (tmp_path / "checkpoint-12/scheduler.pt").touch()
    with running(tmp_path, "trainer", keep=1, spared=["checkpoint-9"]) as save:
        assert nw.checkpoints(tmp_path)[-1].step == 11
        save_as("trainer", save, 11)
    assert sorted(os.listdir(tmp_path)) == [".history-000001", ".history-000002", ".lock"] + [
        f"checkpoint-{step}" for step in (11, 12, 9)
    ]
    assert Directory(str(tmp_path), "trainer").foreign() == ["checkpoint-12"]


def test_a_folder_of_stock_checkpoints_names_the_way_to_take_them_over(tmp_path):
    torch.save({"global_step": 3}, tmp_path / "epoch=0-step=3.ckpt")
    assert nw.checkpoints(tmp_path) == []
    with pytest.raises(FileError, match="netwright adopt"):
        nw.load(tmp_path)


def test_runs_of_earlier_releases_are_listed(tmp_path):
    runs = {
        "v1/run": [3],
        "v2/checkpoint/incremental": [1, 2, 3, 4],
        "v2/checkpoint/sharded": [1, 2],
    }
    for run, steps in runs.items():
        assert [own.step for own in nw.checkpoints(GOLDEN / run)] == steps
    shutil.copy(GOLDEN / "v1/lightning.ckpt", tmp_path)
    assert nw.checkpoints(tmp_path)[0].step == nw.load(tmp_path, key="global_step")
    (folder := tmp_path / "trainer/checkpoint-5").mkdir(parents=True)
    shutil.copy(GOLDEN / "v1/trainer.safetensors", folder / "resume.safetensors")
    safetensors.torch.save_file({"w": torch.ones(2)}, folder / "model.safetensors")
    assert nw.checkpoints(folder.parent)[0].step == 5
    assert_same(nw.load(folder.parent, key="model"), {"w": torch.ones(2)})


def test_a_folder_of_models_is_inspected_verified_and_compared(tmp_path):
    for folder in "a/onnx", "b/onnx":
        (tmp_path / folder).mkdir(parents=True)
        for name in "encoder", "decoder":
            onnx.save(mlp(), tmp_path / folder / f"{name}.onnx")
    a, b = tmp_path / "a", tmp_path / "b"
    assert [*command("inspect", a, "--json")["models"]] == [
        "onnx/decoder.onnx",
        "onnx/encoder.onnx",
    ]
    assert "encoder.onnx" in command("verify", a)
    command("diff", a, b)
    changed = mlp()
    changed.graph.initializer[0].raw_data = bytes(len(changed.graph.initializer[0].raw_data))
    onnx.save(changed, b / "onnx/decoder.onnx")
    command("diff", a, b, status=1)


def write_pieces(folder, table, ranks, how):
    """Split a matrix by turns, by rows or by columns, as that many ranks would."""
    pieces = []
    for rank in range(ranks):
        offsets, step = [0, 0], ranks if how == "turns" else 1
        if how == "turns":
            offsets[0], part = rank, table[rank::ranks]
        else:
            axis = int(how == "columns")
            parts = np.array_split(table, ranks, axis)
            offsets[axis], part = sum(own.shape[axis] for own in parts[:rank]), parts[rank]
        if part.size:
            Snapshot({"t": part}).write(f"{folder}/{Piece.file_of(rank, 'a')}")
            pieces.append(Piece(Piece.file_of(rank, "a"), "t", offsets, [*part.shape], step))
    sharded = Sharded("int32", [*table.shape], pieces)
    nw.save({"t": sharded}, f"{folder}/index.safetensors")
    return sharded


@given(st.integers(1, 5), st.sampled_from(["turns", "rows", "columns"]), st.data())
def test_any_part_of_a_tensor_is_read_from_any_pieces(tmp_path_factory, ranks, how, data):
    folder = tmp_path_factory.mktemp("pieces")
    table = np.arange(data.draw(st.integers(1, 30)) * 4, dtype=np.int32).reshape(-1, 4)
    sharded = write_pieces(folder, table, ranks, how)
    start, step = data.draw(st.integers(0, 6)), data.draw(st.integers(1, 6))
    columns = data.draw(st.sampled_from([range(4), range(1, 3)]))
    expected = torch.from_numpy(table[start::step, columns])
    target = torch.empty(expected.T.shape, dtype=torch.int32).T
    with Archive(str(folder)) as archive:
        archive.shards.fill(target, sharded, [range(start, len(table), step), columns])
    assert torch.equal(target, expected)
    assert np.array_equal(nw.load(folder, key="t", mmap=start % 2 == 0), table)


@pytest.mark.parametrize("how", ["turns", "rows"])
def test_a_rank_reads_only_its_own_rows_and_in_little_memory(tmp_path, how):
    table = np.arange(4_000_000, dtype=np.int32).reshape(-1, 50)
    sharded = write_pieces(tmp_path, table, 2, how)
    (tmp_path / Piece.file_of(1, "a")).unlink()
    rows = range(0, len(table), 4) if how == "turns" else range(10, 20_000)
    target = np.empty((len(rows), 50), np.int32)
    tracemalloc.start()
    with Archive(str(tmp_path)) as archive:
        archive.shards.fill(target, sharded, [rows, range(50)])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.array_equal(target, table[rows])
    assert peak < table.nbytes / 8


@pytest.mark.parametrize(("offset", "step"), [(0, 2), (1, 1), (2, 2), (1, 3), (1, 0), (1, 2.0)])
def test_pieces_that_do_not_fill_their_tensor_are_refused(tmp_path, offset, step):
    sharded = write_pieces(tmp_path, np.zeros((6, 1), np.int32), 2, "turns")
    sharded.pieces[1] = sharded.pieces[1]._replace(offsets=[offset, 0], step=step)
    nw.save({"t": sharded}, tmp_path / "index.safetensors")
    with pytest.raises(ArchiveError, match="cannot be loaded"):
        nw.load(tmp_path)
