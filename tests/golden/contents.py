"""What the golden files hold. `python -m tests.golden.contents FOLDER` writes a new set."""

import argparse
import collections
import dataclasses
import datetime as dt
import decimal
import enum
import fractions
import pathlib
import random
import shutil
import sys
import tempfile
import types
import uuid

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import netwright as nw
from netwright.archive._internal import Snapshot
from netwright.store._chains._shared_base import SharedBase


@nw.register_class(name="golden.Config", version=2)
@dataclasses.dataclass
class Config:
    depth: int


@nw.register_class(name="golden.Colour")
class Colour(enum.Enum):
    RED = 1


def values():
    ramp = torch.arange(24.0).reshape(1, 2, 3, 4)
    return {
        "scalars": [None, True, -(2**70), 0.1, -0.0, float("inf"), 1j, "é\0\ud800", ...],
        "bytes": [b"text", b"\xff\0", bytearray(b"a"), bytes(range(256)) * 8],
        "containers": [(1,), {2}, frozenset("a"), range(1, 9, 2), slice(None, 3), {(1, 2): 3}],
        "collections": [
            collections.OrderedDict(a=1),
            collections.Counter("aab"),
            collections.defaultdict(list, a=[1]),
            collections.deque([1], 4),
            argparse.Namespace(a=1),
            types.SimpleNamespace(a=1),
        ],
        "library": [
            pathlib.Path("a/b"),
            decimal.Decimal("1.50"),
            fractions.Fraction(1, 3),
            uuid.UUID(int=7),
        ],
        "times": [
            dt.datetime(2026, 1, 2, 3, tzinfo=dt.UTC),
            dt.date(2026, 1, 2),
            dt.time(1),
            dt.timedelta(1),
        ],
        "numpy": [
            np.arange(6, dtype=">i2").reshape(2, 3).T,
            np.array(["a", "bc"]),
            np.array(["2026-01-02"], "M8[D]"),
            np.array([(1, 2.0)], [("a", "i1"), ("b", "f8")]),
            np.array([1, "a"], object),
            np.float16(1.5),
            np.dtype("f4"),
        ],
        "torch": [
            *(
                ramp.to(dtype)
                for dtype in (torch.bfloat16, torch.float8_e4m3fn, torch.bool, torch.complex128)
            ),
            ramp.contiguous(memory_format=torch.channels_last),
            torch.nn.Parameter(torch.ones(2)),
            torch.eye(2).to_sparse(),
            torch.tensor(3),
            torch.Size([1]),
            torch.float16,
            torch.device("cpu"),
        ],
        "tied": [ramp, ramp, ramp[0, 1]],
        "registered": [Config(3), Colour.RED],
    }


def generators():
    return [np.random.default_rng(1), np.random.RandomState(1), torch.Generator().manual_seed(1)]


class Draws(torch.utils.data.Dataset):
    def __len__(self):
        return 50

    def __getitem__(self, index):
        return torch.tensor(
            [index, torch.randint(99, ()), np.random.randint(99), random.getrandbits(6)]
        )


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (Draws()[index] for index in range(50))


def sources():
    weights = np.arange(1.0, 41.0)
    return {
        "sequential": nw.data.SequentialSampler(9, rank=1, world_size=2),
        "small": nw.data.RandomSampler(10, seed=1),
        "large": nw.data.RandomSampler(65_537, seed=1, rank=2, world_size=3),
        "huge": nw.data.RandomSampler(10**12, seed=2**40),
        "weighted": nw.data.WeightedSampler(weights, 30, seed=1),
        "distinct": nw.data.WeightedSampler(weights, 30, seed=1, replacement=False),
        "counter": nw.data.StreamSampler(9),
        "loader": nw.DataLoader(Draws(), 2, shuffle=True, seed=1),
        "stream": nw.DataLoader(Stream(), 2, seed=1),
    }


def draw(source, count):
    return [np.asarray(item).tolist() for _, item in zip(range(count), source, strict=False)]


def train(folder, steps):
    """Use only sums of small whole numbers, which every machine rounds alike."""
    torch.manual_seed(0), np.random.seed(0), random.seed(0)
    model, loader = torch.nn.Linear(4, 1, bias=False), sources()["loader"]
    torch.nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.5)
    state = {"model": model, "optimizer": optimizer, "loader": loader, "notes": {"seen": 0}}
    with nw.Checkpointer(folder, state) as checkpoints:
        for batch in loader.batches(steps):
            factor = torch.randint(9, ()) + np.random.randint(9) + random.getrandbits(3)
            (model(batch.float()).sum() * factor).backward()
            if checkpoints.steps % 2:
                optimizer.step()
                optimizer.zero_grad()
            state["notes"]["seen"] += 1
            checkpoints.step()
    return checkpoints.resumed, model.weight.tolist(), state["notes"]


def table():
    return torch.nn.Embedding.from_pretrained(torch.arange(15.0).reshape(5, 3), freeze=False)


def write_sharded(folder):
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2,))
    with nw.Checkpointer(folder, {"model": fully_shard(table(), mesh=mesh)}):
        pass
    dist.destroy_process_group()


def add_rows(folder, steps):
    """Change a row at each step. At step 3 a tensor appears, and at step 4 another goes."""
    state = {"table": torch.arange(4096.0).reshape(256, 16), "passing": torch.ones(3)}
    if dist.is_initialized():
        state["table"] = distribute_tensor(
            state["table"], init_device_mesh("cpu", (2,)), [Shard(0)]
        )
    with nw.Checkpointer(folder, {"state": state}, every=1, incremental=True) as checkpoints:
        while (step := checkpoints.steps + 1) <= steps:
            rows = getattr(state["table"], "_local_tensor", state["table"])
            rows[step * 7] = -step
            state.update({"late": torch.arange(5)} if step == 3 else {})
            state.pop("passing" if step == 4 else None, None)
            checkpoints.step()
    return state


def write_2(folder):
    """Write what is new in version 2: incremental files, and the checkpoints' further keys."""
    from tests.processes import finish

    train(folder / "run", 3)
    add_rows(folder / "incremental", 4)
    finish("-m", "tests.golden.contents", folder / "sharded", "--rank-2", ranks=2)
    SharedBase().save(Snapshot({"w": torch.arange(6.0), "step": 1}), f"{folder}/shared.ckpt")
    for lock in folder.glob("*/.lock"):
        lock.unlink()


def write_3(folder):
    """Write chains of checkpoints of version 3. An archive still has the bytes of version 1."""
    from tests.processes import finish

    add_rows(folder / "incremental", 4)
    finish("-m", "tests.golden.contents", folder / "sharded", "--rank-2", ranks=2)
    SharedBase().save(Snapshot({"w": torch.arange(6.0), "step": 1}), f"{folder}/shared.ckpt")
    for lock in folder.glob("*/.lock"):
        lock.unlink()


def write_sharded_2(folder):
    dist.init_process_group("gloo")
    add_rows(folder, 2)
    dist.destroy_process_group()


def write(folder):
    from tests.integrations import lightning_runs, trainer_runs
    from tests.processes import finish

    folder.mkdir()
    nw.save(values() | {"generators": generators()}, folder / "archive.safetensors")
    states = {}
    for name, source in sources().items():
        source.set_epoch(2)
        draw(source, 3)
        states[name] = {"state": source.state_dict()}
        (fresh := sources()[name]).load_state_dict(states[name]["state"])
        states[name]["next"] = draw(fresh, 12)
    nw.save(states, folder / "samplers.safetensors")
    train(folder / "run", 3)
    finish("-m", "tests.golden.contents", folder / "sharded", "--rank", ranks=2)
    with tempfile.TemporaryDirectory() as scratch:
        lightning_runs.fit(scratch := pathlib.Path(scratch), accumulate_grad_batches=2)
        checkpoint = nw.load(scratch / "batch-1-2.ckpt") | {"callbacks": {}}  # they name folders
        nw.save(checkpoint, folder / "lightning.ckpt")
        trainer_runs.train(scratch)
        shutil.copy(scratch / "checkpoint-5/resume.safetensors", folder / "trainer.safetensors")
    for lock in folder.glob("*/.lock"):
        lock.unlink()


if __name__ == "__main__":
    writers = {"--rank": write_sharded, "--2": write_2, "--rank-2": write_sharded_2}
    writers["--3"] = write_3
    writers.get(sys.argv[-1], write)(pathlib.Path(sys.argv[1]))
