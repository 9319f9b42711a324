"""Incremental checkpoints hold exactly what full ones would, in far fewer bytes."""

import copy
import itertools
import os
import random
import shutil
import uuid
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import safetensors
import torch

import netwright as nw
from netwright._io import storage
from netwright.archive._internal import Snapshot
from netwright.errors import ArchiveError, CheckpointError
from netwright.store._chains._shared_base import SharedBase
from netwright.store._internal import Archive
from tests.archive.crafted import with_metadata
from tests.compare import assert_same
from tests.store.runs import command, running


def steps_in(folder):
    return sorted(name for name in storage.listing(str(folder)) if name.startswith("step-"))


def needs(path):
    with Archive(str(path)) as archive:
        return len(archive.chain.links) - 1


def fresh():
    generator = torch.Generator().manual_seed(0)
    return {
        "table": torch.rand(3000, 8, generator=generator),
        "transposed": torch.rand(16, 400, generator=generator).T,
        "counts": np.zeros(5000, np.int16),
        "cube": torch.zeros(4, 300, 3, dtype=torch.bfloat16),
        "small": torch.zeros(3),
        "log": [],
    }


def change(state, rng):
    """Change one thing, in one of the ways that programs do."""
    name = rng.choice(["table", "table", "transposed", "counts", "cube", "small"])
    match rng.choices(["rows", "all", "grow", "toggle", "zero", "none"], [16, 1, 1, 2, 1, 1])[0]:
        case "rows":
            rows = rng.sample(range(len(state[name])), min(2, rng.choice([1, 200])))
            state[name][rows] += 1
            state["table"].data[rng.sample(range(3000), rng.choice([1, 30, 400])), -1] += 1
        case "all":
            state[name] += 1
        case "grow":
            state["table"] = torch.cat([state["table"], torch.ones(5, 8)])
        case "toggle":
            if state.pop("extra", None) is None:
                state["extra"] = torch.full((900, 4), float(rng.randrange(2)))
        case "zero":
            state[name][0] *= -0.0
    state["log"].append(rng.random())


class Killed(BaseException):
    pass


def kill_at(count, patch):
    """Let the directory change `count` times more, and never again."""
    calls = itertools.count()

    def guarded(function):
        def call(*args, **options):
            if next(calls) >= count:
                raise Killed
            return function(*args, **options)

        return call

    for owner, name in (os, "replace"), (os, "unlink"), (storage, "_move"), (storage, "remove"):
        patch.setattr(owner, name, guarded(getattr(owner, name)))


@pytest.mark.parametrize(
    "seed", [0, 1, 2, *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(3, 12))]
)
def test_any_history_of_saves_changes_kills_and_restarts(tmp_path, seed):
    """The model is a dict of deep copies, by step."""
    rng, model, durable, most = random.Random(seed), {0: fresh()}, 0, 0
    folder = f"memory://{uuid.uuid4().hex}/run" if seed == 0 else str(tmp_path / "run[0]")
    if seed == 0:
        nw.save(0, folder.replace("/run", "/bucket"))
    for _ in range(10):
        state, keep = fresh(), rng.choice([1, 2, 3, 3])
        options = {"keep": keep, "keep_every": 40, "incremental": rng.random() < 0.9}
        options["every"] = rng.choice([None, 1, 1, 2])
        with (
            pytest.MonkeyPatch.context() as patch,
            suppress(Killed),
            nw.Checkpointer(folder, {"state": state}, **options) as checkpoints,
        ):
            assert checkpoints.steps >= durable
            assert_same(state, model[checkpoints.steps])
            if rng.random() < 0.7:
                kill_at(rng.randrange(30), patch)
            for _ in range(rng.randrange(20)):
                change(state, rng)
                model[checkpoints.steps + 1] = copy.deepcopy(state)
                checkpoints.step()
                if rng.random() < 0.3:
                    checkpoints.save()
                    durable = checkpoints.steps
        for name in steps_in(folder):
            path, options = f"{folder}/{name}", {"key": "state", "mmap": rng.random() < 0.5}
            assert_same(nw.load(path, **options), model[int(name[5:14])])
            most = max(most, needs(path))
        with Archive(path) as archive:
            archive.verify()
    assert 1 < most <= 24


class Meter:
    """Counts the bytes of every file that appears or is rewritten, and the most ever stored."""

    def __init__(self, folder):
        self.folder, self.seen, self.most = folder, {}, 0

    def look(self):
        files = [(path.name, path.stat().st_size) for path in self.folder.glob("step-*")]
        self.seen |= {file: file[1] for file in files}
        self.most = max(self.most, sum(size for _, size in files))
        return sum(self.seen.values())


def test_a_frozen_backbone_is_written_once(tmp_path):
    backbone = torch.nn.Sequential(*(torch.nn.Linear(128, 128) for _ in range(20)))
    model = torch.nn.Sequential(backbone.requires_grad_(False), head := torch.nn.Linear(128, 40))
    optimizer, meter = torch.optim.AdamW(head.parameters()), Meter(tmp_path)
    state = {"model": model, "optimizer": optimizer}
    with nw.Checkpointer(tmp_path, state, incremental=True) as checkpoints:
        full = os.path.getsize(checkpoints.save())
        for _ in range(8):
            model(torch.randn(4, 128)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            checkpoints.step()
            newest, written = checkpoints.save(), meter.look()
        assert needs(checkpoints.save("best")) == 0
    assert written - full < 1.2 * 8 * 3 * head.weight.nbytes
    assert (needs(newest), len(steps_in(tmp_path))) == (1, 1 + 3)


@pytest.mark.parametrize("every", [None, 1], ids=["compared-with-files", "compared-in-memory"])
def test_a_table_stays_within_its_bounds_over_several_rebases(tmp_path, every):
    torch.manual_seed(0)
    table = torch.nn.Embedding(6000, 32, sparse=True)
    optimizer, meter, changed = torch.optim.SparseAdam(table.parameters()), Meter(tmp_path), 0
    state = {"table": table, "optimizer": optimizer}
    with nw.Checkpointer(tmp_path, state, every=every, incremental=True) as checkpoints:
        for _ in range(30):
            table(ids := torch.randperm(6000)[:600]).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            checkpoints.step()
            checkpoints._life.wait() if every else checkpoints.save()
            written, changed = meter.look(), changed + 3 * table.weight[ids].nbytes
        full = os.path.getsize(checkpoints.save("full"))
        assert_same(nw.load(tmp_path, key="optimizer"), optimizer.state_dict())
    assert 2 * changed < written < full + 3 * changed
    assert meter.most < 2.2 * full


@pytest.mark.parametrize("every", [None, 1])
def test_when_everything_changes_the_files_are_ordinary(tmp_path, every):
    weights = torch.zeros(300, 1000)
    with nw.Checkpointer(tmp_path, {"w": weights}, every=every, incremental=True) as checkpoints:
        for _ in range(3):
            weights += 1
            checkpoints.step()
            checkpoints.save()
    assert [needs(tmp_path / name) for name in steps_in(tmp_path)] == [0, 0, 0]


def test_a_tensor_that_comes_back_changed_or_unchanged_is_written(tmp_path):
    """Its old copy in memory outlasts the checkpoint that lacks it."""
    table, gradient = np.zeros((200_000, 8)), np.zeros(90_000)
    with running(tmp_path, keep=None, incremental=True) as save:
        for step in range(6):
            gradient[0] = step > 3
            state = {"table": table} | ({} if step % 2 else {"gradient": gradient})
            path = save(step, state)
            assert_same(nw.load(path), state)
            assert bool(needs(path)) == bool(step)


def add_rows(folder, stop):
    """Add 1 to row N at step N."""
    table = torch.zeros(20_000, 16)
    with nw.Checkpointer(folder, {"table": table}, every=1, incremental=True) as checkpoints:
        while checkpoints.steps < stop:
            table.data[checkpoints.steps * 9 : checkpoints.steps * 9 + 9] += 1
            checkpoints.step()
    return table


@pytest.fixture
def chain(tmp_path):
    """Steps 1 to 5, of which each depends on the one before."""
    add_rows(tmp_path / "run", 5)
    return {int(name[5:14]): tmp_path / "run" / name for name in steps_in(tmp_path / "run")}


def flip(path, place):
    data = bytearray(path.read_bytes())
    data[place] ^= 1
    path.write_bytes(data)


def test_a_chain_moves_whole_and_convert_makes_a_file_stand_alone(chain, tmp_path, cli):
    assert [needs(path) for path in chain.values()] == [0, 1, 2, 3, 4]
    with safetensors.safe_open(chain[5], "np") as file:
        assert file.metadata()["netwright.version"] == "2"
    expected = nw.load(chain[5])
    assert expected["table"].sum() == 45 * 16
    assert "needs step-000000004" in command("inspect", chain[5])
    log = cli(
        "-v", "convert", chain[5].parent, "-o", alone := tmp_path / "alone.safetensors"
    ).stderr
    assert log.startswith(f"read {chain[5]} (an archive)\nwrote {alone} ({alone.stat().st_size} b")
    assert "same as the input" in cli("convert", chain[5], "-o", chain[2], status=1).stderr
    shutil.copy(chain[5], lone := tmp_path / "lone.safetensors")
    with pytest.raises(ArchiveError, match="needs .*step-000000004.safetensors, which is missing"):
        nw.load(lone)
    (tmp_path / "run").rename(tmp_path / "moved")
    (tmp_path / "latest").symlink_to(tmp_path / "moved" / chain[5].name)
    for path in alone, tmp_path / "moved", tmp_path / "latest":
        assert_same(nw.load(path), expected)


@pytest.mark.parametrize("harm", ["data", "header", "empty", "missing", "replaced"])
def test_damage_names_the_file_and_what_it_takes_with_it(chain, cli, harm):
    folder = chain[3].parent
    match harm:
        case "data":
            flip(chain[3], 8 + int.from_bytes(chain[3].read_bytes()[:8], "little"))
        case "header":
            flip(chain[3], 300)
        case "empty":
            chain[3].write_bytes(b"")
        case "missing":
            chain[3].unlink()
        case "replaced":
            nw.save({"table": torch.ones(20_000, 16)}, chain[3])
    lost = "depend on it: step-000000004.safetensors, step-000000005.safetensors"
    with pytest.raises(ArchiveError, match=f"step-000000003.*{lost}"):
        nw.load(chain[5], key="table")
    if harm == "data":
        for path in chain[3], chain[5]:
            with pytest.raises(ArchiveError, match=lost):
                command("verify", path)
        assert lost in cli("verify", folder, status=1).stderr
    if harm != "replaced":
        with pytest.warns(UserWarning, match=f"{lost}.*Resuming from step-000000002"):
            assert add_rows(folder, 6).sum() == 54 * 16


def test_a_damaged_root_refuses_the_restart(chain):
    flip(chain[1], -20_000)
    with pytest.raises(CheckpointError, match="(?s)Every checkpoint.*step-000000001.*damaged"):
        add_rows(chain[1].parent, 6)
    assert len(steps_in(chain[1].parent)) == 5


def test_a_run_that_loses_its_base_writes_a_full_checkpoint(tmp_path):
    table = torch.zeros(5000, 8)
    with nw.Checkpointer(tmp_path, {"t": table}, every=1, incremental=True) as checkpoints:
        base = checkpoints.save()
        checkpoints.step()
        checkpoints.save()
        os.unlink(base)
        table[3] = 1
        with pytest.warns(UserWarning, match="missing.*written in full"):  # noqa: PT031
            checkpoints.step()
            checkpoints.save()
    assert torch.equal(nw.load(tmp_path, key="t"), table)


@pytest.mark.parametrize(
    "base",
    [
        "../run/step-000000004.safetensors",
        "{folder}/step-000000004.safetensors",
        "inner.safetensors/step-000000004.safetensors",
        "..\\step-000000004.safetensors",
        "memory://step-000000004.safetensors",
        "link.safetensors",
        "",
    ],
)
def test_a_reference_that_leads_elsewhere_is_refused(chain, tmp_path, base):
    folder = chain[5].parent
    shutil.copytree(folder, tmp_path / "outside")
    shutil.copytree(tmp_path / "outside", folder / "inner.safetensors")
    (folder / "link.safetensors").symlink_to(tmp_path / "outside" / chain[4].name)
    with_metadata(chain[5], base=base.format(folder=folder))
    with pytest.raises(ArchiveError, match="not a file in its own directory"):
        nw.load(chain[5])


def test_a_chain_of_over_a_thousand_files_is_refused(tmp_path):
    with running(tmp_path, incremental=True) as save:
        save(1, {"w": np.zeros(9000)})
        last = Path(save(2, {"w": np.zeros(9000)}))
    with safetensors.safe_open(last, "np") as file:
        own_id = file.metadata()["netwright.id"]
    for count in range(3, 1002):
        base, last = last, Path(shutil.copyfile(last, tmp_path / str(count)))
        with_metadata(last, base=base.name, base_id=own_id)
    assert needs(base) == 999
    with pytest.raises(ArchiveError, match="too long a chain"):
        nw.load(last)


def test_a_circle_is_refused(chain):
    with safetensors.safe_open(chain[5], "np") as file:
        with_metadata(chain[3], base=chain[5].name, base_id=file.metadata()["netwright.id"])
    with pytest.raises(ArchiveError, match="circle"):
        nw.load(chain[5])


@pytest.mark.parametrize("own_folders", [False, True])
def test_files_that_share_a_base_can_be_deleted_in_any_order(tmp_path, own_folders):
    state, saver, saved = {"frozen": torch.rand(50_000), "head": torch.zeros(500)}, SharedBase(), {}
    for step in range(6):
        state["frozen" if step == 4 else "head"] += 1
        (folder := tmp_path / (str(step) if own_folders else "")).mkdir(exist_ok=True)
        saver = SharedBase() if step == 2 else saver  # a restart
        path = folder / f"{step}.ckpt"
        saver.save(Snapshot(state), str(path), after=max(map(str, saved), default=None))
        saved[path] = copy.deepcopy(state)
        assert path.stat().st_size < 4000
    assert len({path.stat().st_ino for path in tmp_path.rglob("base-*")}) == 2
    for path in random.Random(0).sample([*saved], 6):
        assert_same(nw.load(path), saved[path])
        path.unlink()
        saver.collect(str(path.parent))
    assert not list(tmp_path.rglob("*.*"))
