"""How long a checkpoint holds up training, and sharded ones, beside torch's own.

Name `stall`, `costs`, `sharded` or `incremental` as arguments to measure only those.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import timeit
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import netwright as nw
from benchmarks.harness import interleave, publish

RELEASE = "cba9271"  # 0.2.0, which compared 16 values of each tensor among ranks
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]


def model_of(layers: int) -> torch.nn.Module:
    return torch.nn.Sequential(*(torch.nn.Linear(2500, 2500) for _ in range(layers)))


class AsyncSaver:
    """`dcp.async_save`, by default with a stager that keeps its buffers."""

    def __init__(self, folder: Path, state: dict, *, reuses: bool = True) -> None:
        self.folder, self._state, self._saving = folder, state, None
        self._stager = DefaultStager(StagingOptions(False, False, False, False)) if reuses else None
        warnings.filterwarnings("ignore", "torch.distributed is disabled")

    def save(self) -> None:
        states = {name: entry.state_dict() for name, entry in self._state.items()}
        self._saving = dcp.async_save(
            states, checkpoint_id=self.folder / "new", async_stager=self._stager, no_dist=True
        )

    def wait(self) -> None:
        if self._saving is not None:
            self._saving, _ = None, self._saving.result()
            shutil.rmtree(self.folder / "last", ignore_errors=True)
            (self.folder / "new").rename(self.folder / "last")


def stall(folder: Path) -> None:
    state = {"model": model_of(20)}
    tuned, default = AsyncSaver(folder / "a", state), AsyncSaver(folder / "b", state, reuses=False)

    def stock() -> None:
        with open(folder / "model.pt", "wb") as file:
            torch.save(state["model"].state_dict(), file)
            file.flush()
            os.fsync(file.fileno())

    with nw.Checkpointer(folder / "run", state, every=1, keep=1) as checkpoints:
        rivals = {
            "`dcp.async_save`, reusing its buffers": tuned.save,
            "`dcp.async_save`, by default": default.save,
            "`torch.save` and fsync": stock,
        }
        waits = tuned.wait, default.wait, checkpoints._life.wait
        seconds = interleave(
            rivals | {"ours": checkpoints.step}, before=lambda: [w() for w in waits]
        )
    publish(
        "checkpoint-1-stall",
        title="The loop's stall",
        method="""How long a save of 500 MB holds up training, once the write before it has
        finished. Ours is a `step()` that saves. The tensors are on the CPU.""",
        rows=[
            {
                "Peer": name,
                "Peer, ms": seconds[name] * 1e3,
                "netwright, ms": seconds["ours"] * 1e3,
                "Shorter ×": seconds[name] / seconds["ours"],
            }
            for name in rivals
        ],
        packages=["torch"],
    )


def measure_costs(folder: Path) -> None:
    """Print what a `step()` takes with and without a save, in whichever netwright is imported."""
    model = model_of(7)
    wrapped = model
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        wrapped = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    loader = nw.DataLoader(torch.randn(64, 2500), 2)
    state = {"model": wrapped, "optimizer": optimizer, "loader": loader}
    stalls = []
    with nw.Checkpointer(folder / "saving", state, every=1, keep=1) as checkpoints:
        for batch in loader.batches(9):
            getattr(checkpoints, "_life", checkpoints)._writer.wait()
            wrapped(batch).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            if dist.is_initialized():
                dist.barrier()
            stalls.append(timeit.timeit(checkpoints.step, number=1))
    with nw.Checkpointer(folder / "saving", state, every=10**9, keep=1) as checkpoints:
        between = min(timeit.repeat(checkpoints.step, number=300, repeat=7)) / 300
    if not int(os.environ.get("RANK", 0)):
        print(json.dumps([statistics.median(stalls[2:]), between]))
    if dist.is_initialized():
        dist.destroy_process_group()


def costs(folder: Path) -> None:
    archive = subprocess.run(["git", "archive", RELEASE, "src"], check=True, capture_output=True)
    subprocess.run(["tar", "x", "-C", folder], input=archive.stdout, check=True)
    rows = []
    for ranks, launcher in (1, []), (2, TORCHRUN):
        found = []
        for path in folder / "src", Path(nw.__file__).parents[1]:
            command = [sys.executable, *launcher, "-m", "benchmarks.checkpoint", "--costs", folder]
            environment = os.environ | {"PYTHONPATH": str(path)}
            found.append(json.loads(subprocess.check_output(command, env=environment)))
            shutil.rmtree(folder / "saving")
        for action, old, new in zip(("Saving", "Between saves"), *found, strict=True):
            row = {"0.2.0, ms": old * 1e3, "Now, ms": new * 1e3, "Shorter ×": old / new}
            rows.append({"`step()`": action, "Ranks": str(ranks)} | row)
    publish(
        "checkpoint-1-stall-since",
        title="What exactness costs",
        method="""A `step()` on a model and its AdamW moments, 525 MB, alone and under DDP. Release
        0.2.0 compared 16 values of each tensor among ranks. Now all bytes are digested.""",
        rows=rows,
        packages=["torch"],
    )


def sharded(folder: Path) -> None:
    dist.init_process_group("gloo")
    model, mesh = model_of(7), init_device_mesh("cpu", (2,))
    for part in *model, model:
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(2, 2500)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    state = {"model": model, "optimizer": optimizer}

    def read() -> dict:
        return {name: entry.state_dict() for name, entry in state.items()}

    def stock_save() -> None:
        dcp.save(read(), checkpoint_id=folder / "new")
        if dist.get_rank() == 0:
            shutil.rmtree(folder / "stock", ignore_errors=True)
            (folder / "new").rename(folder / "stock")

    def stock_load() -> None:
        dcp.load(found := read(), checkpoint_id=folder / "stock")
        for name, entry in state.items():
            entry.load_state_dict(found[name])

    with nw.Checkpointer(folder / "run", state, keep=1) as checkpoints:
        saves, loads = (
            interleave({"stock": stock, "ours": ours}, before=dist.barrier, rounds=11, warmup=2)
            for stock, ours in ((stock_save, checkpoints.save), (stock_load, checkpoints._resume))
        )
    if dist.get_rank() == 0:
        publish(
            "checkpoint-2-sharded",
            title="FSDP2",
            method="""A model and its AdamW moments, 525 MB, on two gloo ranks. Each rival
            writes a new checkpoint, fsyncs it and removes the old one; ours is `save()`.
            Loading is the restore that entering does, with checksums, into new tensors so that
            damage leaves the run untouched; `dcp.load` overwrites the existing ones.""",
            rows=[
                {
                    "Action": name,
                    "`dcp`, s": s["stock"],
                    "netwright, s": s["ours"],
                    "Faster ×": s["stock"] / s["ours"],
                }
                for name, s in (("Save", saves), ("Load", loads))
            ],
            packages=["torch"],
        )
    dist.destroy_process_group()


def launch_sharded(folder: Path) -> None:
    subprocess.run([sys.executable, *TORCHRUN, "-m", "benchmarks.checkpoint", folder], check=True)


def launch_incremental(_: Path) -> None:
    subprocess.run([sys.executable, "-m", "benchmarks.incremental"], check=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--costs"]:
        measure_costs(Path(sys.argv[2]))
    elif "RANK" in os.environ:
        sharded(Path(sys.argv[1]))
    else:
        tables = {
            "stall": stall,
            "costs": costs,
            "sharded": launch_sharded,
            "incremental": launch_incremental,
        }
        for table in sys.argv[1:] or tables:
            with tempfile.TemporaryDirectory() as scratch:
                tables[table](Path(scratch))
