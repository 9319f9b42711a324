"""How long a checkpoint holds up training, and sharded ones, beside torch's own."""

import os
import shutil
import subprocess
import sys
import tempfile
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


def with_moments(model: torch.nn.Module) -> dict:
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(2, 2500)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return {"model": model, "optimizer": optimizer}


def replicated(folder: Path) -> dict[str, float]:
    state = with_moments(torch.nn.parallel.DistributedDataParallel(model_of(7)))
    stager = DefaultStager(StagingOptions(False, False, False, False))
    group = dist.new_group(backend="gloo")
    saving = []

    def stock() -> None:
        states = {name: entry.state_dict() for name, entry in state.items()}
        options = {"async_stager": stager, "process_group": group}
        saving.append(dcp.async_save(states, checkpoint_id=folder / "async", **options))

    def wait() -> None:
        while saving:
            saving.pop().result()
        checkpoints._life.wait()
        dist.barrier()

    with nw.Checkpointer(folder / "ddp", state, every=1, keep=1) as checkpoints:
        seconds = interleave({"stock": stock, "ours": checkpoints.step}, before=wait, warmup=2)
        wait()
    return seconds


def sharded(folder: Path) -> tuple[dict[str, float], ...]:
    model, mesh = model_of(7), init_device_mesh("cpu", (2,))
    for part in *model, model:
        fully_shard(part, mesh=mesh)
    state = with_moments(model)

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
        return tuple(
            interleave({"stock": stock, "ours": ours}, before=dist.barrier, rounds=7)
            for stock, ours in ((stock_save, checkpoints.save), (stock_load, checkpoints._resume))
        )


def on_two_ranks(folder: Path) -> None:
    dist.init_process_group("gloo")
    warnings.filterwarnings("ignore", "Detected an existing checkpoint")
    actions = "DDP: the loop's stall", "FSDP2: save", "FSDP2: load"
    seconds = replicated(folder), *sharded(folder)
    if dist.get_rank() == 0:
        publish(
            "checkpoint-2-sharded",
            title="Two ranks",
            method="""A model and its AdamW moments, 525 MB, on two gloo ranks, timed on rank 0. The
            stall is that of `step()`, which compares all bytes among the ranks, and of
            `dcp.async_save` with its buffers reused. A save writes a checkpoint, fsyncs it and
            removes the old one. A load reads from the page cache, and ours verifies checksums.""",
            rows=[
                {
                    "Action": name,
                    "`dcp`, ms": s["stock"] * 1e3,
                    "netwright, ms": s["ours"] * 1e3,
                    "Faster ×": s["stock"] / s["ours"],
                }
                for name, s in zip(actions, seconds, strict=True)
            ],
            packages=["torch"],
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    if "RANK" in os.environ:
        on_two_ranks(Path(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            stall(Path(scratch))
        with tempfile.TemporaryDirectory() as scratch:
            command = [sys.executable, *TORCHRUN, "-m", "benchmarks.checkpoint", scratch]
            subprocess.run(command, check=True)
